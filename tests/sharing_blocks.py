"""Blocks whose three layers share an input, or only seem to."""

from torch import nn


class Shared(nn.Module):
    def __init__(self):
        super().__init__()
        self.q, self.k, self.v = nn.Linear(24, 40), nn.Linear(24, 16), nn.Linear(24, 16, False)
        self.norm = nn.Identity()

    def forward(self, x):
        q = self.norm(self.q(x).view(-1, 8))
        return q, self.k(x), self.v(x).view(-1)


class Rebound(Shared):
    def forward(self, x):
        q = self.q(x)
        x = x * 2
        return q, self.k(x), self.v(x)


class Written(Shared):
    def forward(self, x):
        q = self.q(x)
        x.neg_()
        return q, self.k(x), self.v(x)


class Aliased(Shared):
    def forward(self, x):
        alias = x.data
        q = self.q(x)
        alias *= 2
        return q, self.k(x), self.v(x)


class Hidden(Shared):
    """Its write shows only at run time."""

    def forward(self, x):
        alias, activation = x, nn.ReLU(inplace=True)
        return self.q(x), activation(alias), self.k(x), self.v(x)


class Crossed(Shared):
    def forward(self, x):
        memory = x.flip(0)
        return self.k(memory), self.q(x), self.v(memory)


class Branched(Shared):
    def forward(self, x):
        q = self.q(x)
        return (q, self.k(x), self.v(x)) if len(x) > 1 else (q,)
