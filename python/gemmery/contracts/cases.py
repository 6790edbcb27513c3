"""A problem's sizes, in one dtype and layout."""

from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Case:
    """One problem to run. Each size is also an attribute, under its name in lower case."""

    dtype: str
    layout: str
    names: tuple[str, ...]
    extents: Shape  # with groups: the first size's sum, and the largest of each other
    batch: int = 1
    groups: tuple[Shape, ...] = ()
    scalars: tuple[tuple[str, float], ...] = ()  # the scalars that differ from their defaults
    fusion: tuple[str, ...] = ()  # words for what the call adds or omits, such as "bias"

    def __getattr__(self, name: str) -> int:
        # This uses vars(), because unpickling asks for attributes before there are any.
        for index, own in enumerate(vars(self).get("names", ())):
            if own.lower() == name:
                return self.extents[index]
        raise AttributeError(f"a case has no size named {name!r}")

    @property
    def by_name(self) -> dict[str, int]:
        return dict(zip(self.names, self.extents, strict=True))

    @property
    def for_estimates(self) -> dict[str, int]:
        """The sizes that a family's estimate gets. `parts` counts the projections in N."""
        parts = 1 + sum(word.count("+") for word in self.fusion)
        return {"batch": self.batch, "parts": parts} | self.by_name

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The sizes of each member of the batch, or of each group."""
        return self.groups or (self.extents,) * self.batch

    @property
    def sizes(self) -> str:
        """The sizes as text, in the form that `problems=` takes."""
        sizes = "+".join("x".join(map(str, shape)) for shape in self.groups or (self.extents,))
        return ":".join((sizes if self.batch == 1 else f"{sizes}@{self.batch}", *self.fusion))

    def __str__(self) -> str:
        scalars = (f"{name}={value:g}" for name, value in self.scalars)
        if self.layout != "r":
            return " ".join((self.dtype, self.layout, self.sizes, *scalars))
        # This is the layout of every operation that offers no choice, so it says nothing.
        sizes = (f"{name}={extent}" for name, extent in self.by_name.items())
        return " ".join((self.dtype, *sizes, *self.fusion, *scalars))
