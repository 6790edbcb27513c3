"""A problem's sizes, in one dtype and layout."""

from dataclasses import dataclass

Shape = tuple[int, ...]


@dataclass(frozen=True, order=True)
class Case:
    """Each size is also an attribute, by its name in lower case."""

    dtype: str
    layout: str
    names: tuple[str, ...]
    extents: Shape  # with groups: the first size's sum, and the largest of each other
    batch: int = 1
    groups: tuple[Shape, ...] = ()
    scalars: tuple[tuple[str, float], ...] = ()  # those that do not have their default
    fusion: tuple[str, ...] = ()  # what the call adds to the operation, in that operation's words

    def __getattr__(self, name: str) -> int:
        # Through vars(), since unpickling asks for attributes before there are any.
        for index, own in enumerate(vars(self).get("names", ())):
            if own.lower() == name:
                return self.extents[index]
        raise AttributeError(f"a case has no size named {name!r}")

    @property
    def by_name(self) -> dict[str, int]:
        return dict(zip(self.names, self.extents, strict=True))

    @property
    def shapes(self) -> tuple[Shape, ...]:
        """The sizes of each member of the batch, or of each group."""
        return self.groups or (self.extents,) * self.batch

    @property
    def sizes(self) -> str:
        """As `problems=` takes them."""
        sizes = "+".join("x".join(map(str, shape)) for shape in self.groups or (self.extents,))
        return ":".join((sizes if self.batch == 1 else f"{sizes}@{self.batch}", *self.fusion))

    def __str__(self) -> str:
        scalars = (f"{name}={value:g}" for name, value in self.scalars)
        return " ".join((self.dtype, self.layout, self.sizes, *scalars))
