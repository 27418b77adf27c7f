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


def signature_of(arguments):
    """The signature of an `ast.arguments`. A default that is no literal stays as its source text."""

    def default(node):
        try:
            return inspect.Parameter.empty if node is None else ast.literal_eval(node)
        except ValueError:
            return ast.unparse(node)

    kinds = inspect.Parameter
    positional = [(one, kinds.POSITIONAL_ONLY) for one in arguments.posonlyargs]
    positional += [(one, kinds.POSITIONAL_OR_KEYWORD) for one in arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    rows = [(*pair, node) for pair, node in zip(positional, defaults, strict=True)]
    rows.append((arguments.vararg, kinds.VAR_POSITIONAL, None))
    keywords = zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)
    rows += [(one, kinds.KEYWORD_ONLY, node) for one, node in keywords]
    rows.append((arguments.kwarg, kinds.VAR_KEYWORD, None))
    return inspect.Signature(
        [inspect.Parameter(one.arg, kind, default=default(node)) for one, kind, node in rows if one]
    )


def _without_self(signature):
    return signature.replace(parameters=list(signature.parameters.values())[1:])


def _declared(node):
    """The fields, properties and attributes of `self` that a class statement declares."""
    names = {one.target.id for one in node.body if isinstance(one, ast.AnnAssign)}
    for one in ast.walk(node):
        if isinstance(one, ast.FunctionDef) and "property" in map(ast.unparse, one.decorator_list):
            names.add(one.name)
        if isinstance(one, ast.Attribute) and isinstance(one.ctx, ast.Store):
            names.update([one.attr] if ast.unparse(one.value) == "self" else [])
    return names


class Imported:
    def __init__(self, value):
        self.value = value

    def call(self):
        return inspect.signature(self.value)

    def bases(self):
        return [base.__name__ for base in self.value.__mro__[1:]]

    def method(self, name):
        """Whether it is a coroutine function, and its signature."""
        function = getattr(self.value, name)
        return inspect.iscoroutinefunction(function), _without_self(inspect.signature(function))

    def has(self, name):
        ours = [base for base in self.value.__mro__ if base.__module__.startswith("rl_checkpoint")]
        statements = (ast.parse(textwrap.dedent(inspect.getsource(base))).body[0] for base in ours)
        return hasattr(self.value, name) or any(name in _declared(node) for node in statements)


class SourceClass:
    """A class as its source has it. Imports and base classes are followed as far as they are ours."""

    def __init__(self, module, name):
        self._statements, self._names = [], []
        self._follow(module, name)
        assert self._statements, f"{module} does not define {name}"

    def _follow(self, module, name):
        if module.partition(".")[0] != "rl_checkpoint":
            self._names.append(name)
            return
        path = PACKAGE.parent.joinpath(*module.split("."))
        path = path / "__init__.py" if path.is_dir() else path.with_suffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ClassDef) and node.name == name:
                self._statements.append(node)
                self._names.append(name)
                for base in node.bases:
                    self._follow(module, ast.unparse(base))
            elif isinstance(node, ast.ImportFrom):
                for alias in node.names:
                    if (alias.asname or alias.name) == name:
                        self._follow(node.module, alias.name)

    def call(self):
        return self.method("__init__")[1]

    def bases(self):
        return self._names[1:]

    def method(self, name):
        for node in (node for statement in self._statements for node in statement.body):
            if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef) and node.name == name:
                is_coroutine = isinstance(node, ast.AsyncFunctionDef) and not any(
                    isinstance(one, ast.Yield) for one in ast.walk(node)
                )
                return is_coroutine, _without_self(signature_of(node.args))
        raise AttributeError(f"{self._names[0]} has no method {name}")

    def has(self, name):
        return any(name in _declared(node) for node in self._statements)
