"""Lets a framework be imported without its GPU kernel packages, which have no wheels.

Nothing in them is called: the tests run only the framework's end-of-job code.
"""

import abc
import importlib.abc
import importlib.machinery
import sys
import types

PACKAGES = ("transformer_engine", "transformer_engine_torch", "modelopt")


class Anything(abc.ABCMeta):
    def __iter__(cls):
        return iter(())

    def __getattr__(cls, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


class Module(types.ModuleType):
    __path__ = ()
    __version__ = "2.12.0"

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return Anything(name, (), {})


class Finder(importlib.abc.MetaPathFinder, importlib.abc.Loader):
    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in PACKAGES:
            return importlib.machinery.ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return Module(spec.name)

    def exec_module(self, module):
        pass


def stand_in():
    sys.meta_path.append(Finder())
