"""Iterators that are written as classes, as data loaders are."""


class Reader:
    def __init__(self, items):
        self.items, self.position = items, 0

    def __iter__(self):
        return self

    def __next__(self):
        if self.position == len(self.items):
            raise StopIteration
        self.position += 1
        return self.items[self.position - 1]


class Loader(Reader):
    """Starts again for each epoch."""

    def __iter__(self):
        self.position = 0
        return self
