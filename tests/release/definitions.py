"""Two ways to look at a public name: by importing it, or by reading its source where that is impossible."""

import ast
import importlib
import inspect
import textwrap

from releases import PACKAGE

# These import libraries that have test environments of their own.
NOT_IMPORTABLE = ("rl_checkpoint.engines.vllm", "rl_checkpoint.trainers.verl")


def definition(module, name):
    if module in NOT_IMPORTABLE:
        return SourceClass(module, name)
    return Imported(getattr(importlib.import_module(module), name))


def _declared(statement):
    """The fields, methods and attributes of `self` that a class statement declares."""
    names = {node.target.id for node in statement.body if isinstance(node, ast.AnnAssign)}
    names |= {getattr(node, "name", None) for node in statement.body}
    stored = (node for node in ast.walk(statement) if isinstance(getattr(node, "ctx", None), ast.Store))
    return names | {
        node.attr for node in stored if ast.unparse(node).startswith("self.") and hasattr(node, "attr")
    }


class Imported:
    def __init__(self, value):
        self._value = value

    def signature(self, method):
        """That of a method, or with an empty name that of the function or constructor itself."""
        return inspect.signature(getattr(self._value, method) if method else self._value)

    def docstring(self, method):
        """A constructor's arguments are described in the docstring of its class or of `__init__`."""
        if method:
            return inspect.getdoc(getattr(self._value, method)) or ""
        return f"{inspect.getdoc(self._value)}\n{inspect.getdoc(self._value.__init__)}"

    def has(self, name):
        ours = [base for base in self._value.__mro__ if base.__module__.startswith("rl_checkpoint")]
        statements = (ast.parse(textwrap.dedent(inspect.getsource(base))).body[0] for base in ours)
        return hasattr(self._value, name) or any(name in _declared(node) for node in statements)


class SourceClass:
    """A class as its source has it. Imports and base classes are followed as far as they are ours."""

    def __init__(self, module, name):
        self._statements = []
        self._follow(module, name)
        assert self._statements, f"{module} does not define {name}"

    def _follow(self, module, name):
        if module.partition(".")[0] != "rl_checkpoint":
            return
        path = PACKAGE.parent.joinpath(*module.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and node.name == name:
                self._statements.append(node)
                for base in node.bases:
                    self._follow(module, ast.unparse(base))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        self._follow(node.module, alias.name)

    def signature(self, method):
        for node in (node for statement in self._statements for node in statement.body):
            if getattr(node, "name", None) == (method or "__init__"):
                return signature_of(node.args)
        raise AttributeError(f"there is no method {method}")

    def docstring(self, method):
        methods = [node for statement in self._statements for node in statement.body]
        found = [node for node in methods if getattr(node, "name", None) == (method or "__init__")]
        return "\n".join(ast.get_docstring(node) or "" for node in found + self._statements * (not method))

    def has(self, name):
        return any(name in _declared(node) for node in self._statements)


def signature_of(arguments):
    """The signature of an `ast.arguments`, without `*args` and `**kwargs`. A default stays a syntax tree."""
    kinds = inspect.Parameter
    defaults = [None] * (len(arguments.args) - len(arguments.defaults)) + arguments.defaults
    groups = [
        (kinds.POSITIONAL_OR_KEYWORD, arguments.args, defaults),
        (kinds.KEYWORD_ONLY, arguments.kwonlyargs, arguments.kw_defaults),
    ]
    return inspect.Signature(
        inspect.Parameter(argument.arg, kind, default=default or kinds.empty)
        for kind, listed, defaults in groups
        for argument, default in zip(listed, defaults, strict=True)
    )
