"""Generates a random graph of objects and files, and a step that edits it in many ways."""

import array
import collections
import mmap
import operator
import os
import random
import shutil
import threading
import types
from multiprocessing import Process

import numpy as np
import torch


class Plain:
    pass


class Slotted:
    __slots__ = ("first", "second", "third")


class ListWithAttributes(list):
    pass


class DictWithAttributes(dict):
    pass


class Worker(threading.Thread):
    pass


class Child(Process):
    pass


class Layer(torch.nn.Module):
    pass


HOLDERS = [Plain, Slotted, ListWithAttributes, DictWithAttributes, Worker, Child, Layer]
HOLDERS.append(types.SimpleNamespace)
DTYPES = ["f2", "f4", "f8", "i1", "u8", "?", "c8", "U3", "S2", "M8[s]", ">f4", "O", "f4,i2", "O,f8"]
# The largest exceeds the budget for saving data that no code refers to by name.
BYTES = [64, 64, 4096, 2**19, 2**22 + 4096]


def handed_back(item):
    return item


class Program:
    """`root` is the graph, and `step` edits it. Files are in `folder`."""

    def __init__(self, seed, folder, with_files=True):
        self.rng, self.folder = random.Random(seed), folder
        self.globals = {"__name__": "generated", "handed_back": handed_back, "torch": torch}
        self.globals |= {"np": np, "os": os, "shutil": shutil, "operator": operator}
        self.lines, self.handles, self._count = [], [], 0
        self._leaves = [self._numbers, self._records, self._array, self._array, self._views]
        self._leaves += [self._generator, self._other_container]
        self._leaves += [self._file, self._open_file, self._memory_map] if with_files else []
        self.root = self._holder("root", depth=self.rng.randint(1, 4))
        self._compile()

    def close(self):
        for handle in self.handles:
            handle.close()

    def _compile(self):
        way = self.rng.choice(["argument", "global", "closure", "default"])
        parameters = {"argument": "x, root", "default": "x, root=root"}.get(way, "x")
        body = "".join(f"        {line}\n" for line in self.lines)
        made_from = "unused" if way == "global" else "root"
        self.source = (
            f"def make({made_from}):\n    def step({parameters}):\n{body}"
            "        return x.log()\n    return step\n"
        )
        self.globals |= {"root": self.root} if way == "global" else {}
        exec(compile(self.source, str(self.folder.parent / "generated.py"), "exec"), self.globals)
        self.step = self.globals["make"](self.root)
        self.arguments = [self.root] if way == "argument" else []

    def _fresh(self, prefix):
        self._count += 1
        return f"{prefix}{self._count}"

    def _constant(self, value):
        """The name of a new global with this value, so that the step has no literal for it."""
        self.globals[name := self._fresh("CONSTANT")] = value
        return name

    def _edit(self, target, edits):
        """Adds some of the edits: directly, through a variable, or in another function."""
        for edit in self.rng.sample(edits, min(len(edits), self.rng.randint(0, 2))):
            name = self._fresh("edit")
            way = self.rng.choice(["in place", "variable", "returned", "function"])
            if way == "function":
                source = f"def {name}(it):\n    {edit.replace('@', 'it')}"
                exec(compile(source, str(self.folder.parent / "edits.py"), "exec"), self.globals)
                self.lines.append(f"{name}({target})")
            elif way == "in place":
                self.lines.append(edit.replace("@", target))
            else:
                self.lines.append(f"{name} = {'handed_back' * (way == 'returned')}({target})")
                self.lines.append(edit.replace("@", name))

    # Holders

    def _node(self, path, depth):
        return self._holder(path, depth) if depth else self.rng.choice(self._leaves)(path)

    def _holder(self, path, depth):
        def child(step):
            return self._node(step, self.rng.randrange(depth))

        kind = self.rng.choice([*HOLDERS, *HOLDERS, dict, list, tuple, "objects", "closure"])
        if kind is dict:
            return {key: child(f"{path}[{key!r}]") for key in ("a", 2, (3, 4))}
        if kind in (list, tuple):
            return kind(child(f"{path}[{position}]") for position in range(3))
        if kind == "objects":
            holder = np.empty(2, object)
            holder[0], holder[1] = child(f"{path}[0]"), child(f"{path}[1]")
            return holder
        if kind == "closure":
            held = child(f"{path}()")
            return lambda: held
        holder = kind()
        first, second, third = (
            Slotted.__slots__ if kind is Slotted else [self._fresh("field") for _ in range(3)]
        )
        setattr(holder, third, 0)
        for name in (first, second):
            setattr(holder, name, child(self._attribute(path, name, kind)))
        computed = f"setattr(@, {self._constant(third)}, [1])"
        self._edit(path, [f"@.{third} = 1.5", computed, f"@.{third} = 0; del @.{third}"])
        return holder

    def _attribute(self, path, name, kind):
        ways = [
            f"{path}.{name}",
            f"{path}.{name}",
            f"getattr({path}, {self._constant(name)})",
            f"getattr({path}, {name[:2]!r} + {self._constant(name[2:])})",
            f"{self._constant(operator.attrgetter(name))}({path})",
        ]
        ways += [] if kind in (Slotted, Layer) else [f"vars({path})[{self._constant(name)}]"]
        return self.rng.choice(ways)

    # Leaves

    def _numbers(self, path):
        edits = ["@.append(1)", "@.pop(0)", "@[1] = -1", "@.reverse()", "operator.iadd(@, [2])"]
        self._edit(path, edits)
        # Most of a long list is one number, or a shift would give a comparison 200,000 new values.
        return [min(number, 200) for number in range(self.rng.choice([5, 500, 200_000]))]

    def _records(self, path):
        edits = ["@[-1]['seen'] += 1", "@[2]['tags'].append(0)", "@[3].clear()", "@.pop(1)"]
        self._edit(path, edits)
        return [{"seen": 0, "tags": []} for _ in range(self.rng.choice([8, 8, 300, 6000]))]

    def _other_container(self, path):
        container, edits = self.rng.choice(
            [
                ({1, 2}, ["@.add(3)", "@.discard(1)"]),
                (collections.deque([1, 2], 2), ["@.append(3)", "@.rotate()"]),
                (collections.OrderedDict(a=1, b=2), ["@.move_to_end('a')", "@['c'] = 3"]),
                (collections.defaultdict(list), ["@['new']", "@[1].append(2)"]),
                (bytearray(b"abc"), ["@[0] = 0", "memoryview(@)[1] = 0"]),
                ({}, ["@[1] = 2"]),
                ([], ["@.append([])"]),
            ]
        )
        self._edit(path, edits)
        return container

    def _generator(self, path):
        self._edit(path, ["@.random()"])
        return self.rng.choice([random.Random, np.random.default_rng, np.random.RandomState])(0)

    def _zeros(self):
        dtype = np.dtype(self.rng.choice(DTYPES))
        length = min(self.rng.choice(BYTES) // dtype.itemsize, 70_000 if dtype.hasobject else 2**30)
        return np.zeros((max(length // 4, 2), 4), dtype, self.rng.choice("CF"))

    def _array_edits(self):
        ones = "np.ones((), @.dtype)"
        return [
            f"@[-1] = {ones}",
            f"@.T[0][...] = {ones}",
            f"np.copyto(@[::2], {ones})",
            f"np.put(@, [1], {ones})",
            f"operator.setitem(@, 0, {ones})",
            f"next(iter(@)).fill({ones}[()])",
        ]

    def _array(self, path):
        self._edit(path, self._array_edits())
        return self._zeros()

    def _views(self, path):
        """Two views of one array, which may itself be out of the step's reach."""
        base = self._zeros()
        for position in range(2):
            self._edit(f"{path}[{position}]", self._array_edits())
        return base[:, 1:3], self.rng.choice([base, base[::-1], base.T])

    def _file(self, path):
        folder = self.folder / self._fresh("folder")
        (folder / "old").mkdir(parents=True)
        for name in ("a", "b", "c", "old/d"):
            (folder / name).write_text(name * 9)
        (folder / "latest").symlink_to("c")
        edits = [
            "(@ / 'a').write_text('new')",
            "with open(@ / 'a', 'a') as file: file.write('more')",
            "with open(@ / 'c', 'r+') as file: file.write('x')",
            "(@ / 'b').unlink(missing_ok=True)",
            "(@ / 'new').write_text('new'); os.replace(@ / 'new', @ / 'a')",
            "os.rename(@ / 'old', @ / 'older') if (@ / 'old').exists() else None",
            "shutil.rmtree(@ / 'old', ignore_errors=True)",
            "os.makedirs(@ / 'x' / 'y'); np.save(@ / 'x' / 'y' / 'z', 1)",
            "torch.save([1], @ / 'a')",
            "torch.save([1], str(@ / 'saved.pt'))",
            "os.remove(@ / 'latest'); os.symlink('a', @ / 'latest')",
            "(@ / 'latest').write_text('through the link')",
            "os.truncate(@ / 'c', 1)",
            "shutil.copy(@ / 'c', @ / 'a')",
        ]
        for _ in range(2):
            # Each edit may come only once, since some of them cannot be repeated.
            some = self.rng.sample(edits, 3)
            edits = [edit for edit in edits if edit not in some]
            self._edit(path, some)
        return folder

    def _open_file(self, path):
        (file := self.folder / self._fresh("file")).write_text("one\ntwo\nthree\n")
        mode = self.rng.choice(["r", "a", "w", "r+"])
        self.handles.append(handle := file.open(mode))
        if mode == "r":
            self._edit(path, ["@.readline()", "@.read()"])
        else:
            handle.write("before\n")
            edits = ["@.write('x')", "print(1, file=@, flush=True)"]
            self._edit(path, edits if mode == "a" else [*edits, "@.seek(0); @.truncate()"])
        return handle

    def _memory_map(self, path):
        file = self.folder / self._fresh("map")
        array.array("f", range(8)).tofile(handle := file.open("w+b"))
        handle.flush()
        self.handles.append(handle)
        if self.rng.random() < 0.5:
            self._edit(path, ["@[1] = -1", "@.fill(3)"])
            return np.memmap(file, "f4", "r+")
        self._edit(path, ["@[5] = 7", "@.write(b'abc')"])
        self.handles.append(mmap.mmap(handle.fileno(), 0))
        return self.handles[-1]
