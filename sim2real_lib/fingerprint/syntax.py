"""From a live function to a hash of its syntax tree, and to the names that it refers to.

The hash ignores comments, docstrings, annotations, formatting and the names of local variables.
Unlike bytecode or `ast.dump`, it is the same on every version of Python.
"""

import ast
import dis
import inspect
import warnings
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import CodeType, FunctionType

from sim2real_lib.errors import Sim2RealError
from sim2real_lib.files import hash_values

IGNORED_FIELDS = frozenset({"annotation", "returns", "type_params", "type_comment", "kind", "ctx"})


@dataclass(frozen=True)
class FunctionSyntax:
    hash: str
    global_names: list[str]
    attribute_names: list[str]
    imports: list[tuple[str, str]]  # (module, name) of each `from module import name` in the body
    imported_modules: list[str]


def read_function_syntax(function: FunctionType) -> FunctionSyntax | None:
    """Return None if `function` has no source. Raise if its file has changed since the import."""
    code = function.__code__
    # A cell's source cannot change, and an import hook (pytest's) compiles other code from a file.
    if type(function.__globals__.get("__loader__")) is SourceFileLoader:
        path = Path(code.co_filename)
        return parse_function(code, path.read_bytes(), True) if path.is_file() else None
    try:
        lines, _ = inspect.findsource(code)
    except OSError:
        return None
    return parse_function(code, "".join(lines), False)


@cache
def parse_function(code: CodeType, source: str | bytes, is_file: bool) -> FunctionSyntax | None:
    tree, compiled_codes = compile_source(source)
    if is_file:  # an edited comment may have moved the function to another line
        signature = get_code_signature(code)
        matches = [
            candidate
            for candidate in compiled_codes
            if candidate.co_qualname == code.co_qualname
            and get_code_signature(candidate) == signature
        ]
        if not matches:
            raise Sim2RealError(
                f"{code.co_filename} was edited after it was imported, so this process still runs "
                f"the earlier {code.co_qualname}. Restart the kernel, or run the command again."
            )
        code = code if code in matches else matches[0]
    if not (nodes := [node for node in ast.walk(tree) if is_definition_of(node, code)]):
        return None
    definition = nodes[-1]  # of nested lambdas, the innermost
    descendants = list(ast.walk(definition))
    codes, global_names = list(iter_code_objects(code)), list_global_names(code)
    # Callers can pass a parameter by keyword, so its name is part of the behaviour.
    parameters = {node.arg for node in descendants if isinstance(node, ast.arg)}
    variables = {name for nested in codes for name in nested.co_varnames + nested.co_cellvars}
    assigned = [n.id for n in descendants if isinstance(n, ast.Name) and type(n.ctx) is ast.Store]
    local_names = variables - parameters - set(global_names)
    numbers = {name: n for n, name in enumerate(dict.fromkeys(assigned)) if name in local_names}
    return FunctionSyntax(
        hash_values(serialize_node([definition], numbers)),
        global_names,
        sorted({node.attr for node in descendants if isinstance(node, ast.Attribute)}),
        [
            ("." * node.level + (node.module or ""), alias.name)
            for node in descendants
            if isinstance(node, ast.ImportFrom)
            for alias in node.names
        ],
        [a.name for node in descendants if isinstance(node, ast.Import) for a in node.names],
    )


@cache
def compile_source(source: str | bytes) -> tuple[ast.Module, list[CodeType]]:
    """Return the syntax tree of a file or cell and all its code objects: none, if it is invalid."""
    with suppress(SyntaxError), warnings.catch_warnings(action="ignore", category=SyntaxWarning):
        tree = ast.parse(source)
        code = compile(tree, "<source>", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
        return tree, list(iter_code_objects(code))
    return ast.Module([], []), []


def hash_source_file(path: Path) -> str:
    """Hash the syntax tree of a whole file, without running it."""
    return hash_values(serialize_node(compile_source(path.read_bytes())[0], {}))


def list_global_names(code: CodeType) -> list[str]:
    instructions = (i for nested in iter_code_objects(code) for i in dis.get_instructions(nested))
    return sorted({i.argval for i in instructions if i.opname in ("LOAD_GLOBAL", "LOAD_NAME")})


def iter_code_objects(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from iter_code_objects(constant)


def get_code_signature(code: CodeType) -> CodeType:
    """Return `code` without its line numbers, which take part in the equality of code objects."""
    constants = [get_code_signature(c) if isinstance(c, CodeType) else c for c in code.co_consts]
    return code.replace(co_firstlineno=1, co_linetable=b"", co_consts=tuple(constants))


def is_definition_of(node: ast.AST, code: CodeType) -> bool:
    match node:
        case ast.Lambda() if (code.co_name, code.co_firstlineno) == ("<lambda>", node.lineno):
            # Several can start on one line, so compare the source range of each instruction.
            body = node.body
            start, end = (body.lineno, body.col_offset), (body.end_lineno, body.end_col_offset)
            ranges = [((p[0], p[2]), (p[1], p[3])) for p in code.co_positions() if p[3]]
            return any(start <= first and last <= end for first, last in ranges)
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            first_line = min(part.lineno for part in [node, *node.decorator_list])
            return (code.co_name, code.co_firstlineno) == (node.name, first_line)
    return False


def serialize_node(node: object, local_numbers: dict[str, int]) -> object:
    """Convert a syntax tree to nested lists, without docstrings, annotations and empty fields."""
    match node:
        case list():
            return [serialize_node(item, local_numbers) for item in node if not is_inert(item)]
        case ast.Constant():
            return repr(node.value)
        case ast.Name() if node.id in local_numbers:
            return local_numbers[node.id]
        case ast.AnnAssign(value=ast.expr() as value):
            return serialize_node(ast.Assign([node.target], value), local_numbers)
        case ast.AST():
            fields = [
                (name, serialize_node(value, local_numbers))
                for name, value in ast.iter_fields(node)
                if name not in IGNORED_FIELDS and value not in (None, [])
            ]
            return [type(node).__name__, *fields]
    return node


def is_inert(statement: object) -> bool:
    """Whether a statement is a docstring, or an annotation without a value."""
    match statement:
        case ast.Expr(value=ast.Constant()) | ast.AnnAssign(value=None):
            return True
    return False
