"""Writes the pages of the reference that come from the code: the commands, the API and the reports' keys.

Run `python docs/make_reference.py` after you change a flag, a public docstring or `report/types.py`. It needs
the `dask` extra. A test fails while a page is stale.
"""

import ast
import enum
import inspect
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import typer.main

import bitwright
from bitwright import boost, cli
from bitwright.boost import dask
from bitwright.cli.help_sections import Heading
from bitwright.report import types as report_types

FOLDER = Path(__file__).with_name("reference")
NOTICE = "<!-- Written by docs/make_reference.py. Change the source, and run that script. -->"

API_SECTIONS = {
    "Jobs": "quantize analyze calibrate export compare inspect tune",
    "Results and settings": "Result Plan AnalysisConfig EfficiencyWeights NormalizationFactors",
    "Errors": "BitwrightError BudgetError InputError OutputError BitwrightWarning",
    "Calibration": "Observer CalibStats QuantizationParams QuantizationType",
    "Tensors": "NdArrayQTensor QuantScheme QParams QuantValue ScaleType QuantStore QuantMode AccPrecision "
    "Propagation save_tensors load_tensors quantize_gguf pack unpack",
    "Boosted trees": "boost.Classifier boost.Regressor boost.Ranker boost.Model GradientStats",
    "Boosted trees on Dask": "boost.dask.DaskClassifier boost.dask.DaskRegressor boost.dask.DaskRanker "
    "boost.dask.WorkerLostError",
}
REPORT_SECTIONS = {
    "Report": "The report",
    "Refusal": "The report of a refusal",
    "Analysis": "An analysis",
    "Comparison": "A comparison",
    "Inspection": "An inspection",
    "CalibrationSummary": "A calibration",
}
SECTION_TITLE = re.compile(r"^(Args|Keyword Args|Attributes|Returns|Yields|Raises|Warns):$", re.MULTILINE)
# Nearly everything can raise these, so the page says that once.
USUAL_ERRORS = ("InputError", "OutputError")
# A longer run of parameters is cut from a signature, and is not described a second time.
MANY_PARAMETERS = 10


def one_line(text: str) -> str:
    return " ".join(text.split())


def code_list(names: Sequence[str]) -> str:
    return ", ".join(f"`{name}`" for name in names)


def link(heading: str) -> str:
    anchor = re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-")
    return f"[`{heading}`](#{anchor})"


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = []
    for row in (header, ["---"] * len(header), *rows):
        cells = [cell.replace("|", "\\|") for cell in row]
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


# The commands


def all_commands(name: str, command) -> Iterator[tuple]:
    """Yield each command that does a job, with the words that call it."""
    if not hasattr(command, "commands"):
        yield name, command
        return
    for word, inner in command.commands.items():
        yield from all_commands(f"{name} {word}", inner)


def is_argument(parameter) -> bool:
    return parameter.param_type_name == "argument"


def spelling(parameter) -> str:
    if is_argument(parameter):
        return parameter.metavar or parameter.name.upper()
    flags = " / ".join([", ".join(sorted(parameter.opts, key=len)), *parameter.secondary_opts])
    if parameter.is_flag:
        return flags
    return f"{flags} {parameter.metavar or 'VALUE'}"


def flag_help(parameter) -> str:
    text = one_line(parameter.help or "")
    text = re.sub(r"\[default: (.*)\]", r"Default: \1.", text)
    if not is_argument(parameter) and parameter.show_default and parameter.default:
        text += f" Default: {parameter.default}."
    return text.strip()


def command_blocks(name: str, command, described: dict[tuple[str, str], str]) -> list[str]:
    """Describe a command. `described` maps each row that is on the page to the command that has it."""
    required = [spelling(parameter).split(", ")[-1] for parameter in command.params if parameter.required]
    usage = " ".join([name, *required, "[OPTIONS]"])
    paragraphs = [one_line(paragraph) for paragraph in command.help.split("\n\n")]
    blocks = [f"## {name}", f"```text\n{usage}\n```", *paragraphs]

    sections = defaultdict(list)
    repeated = defaultdict(list)
    for parameter in command.params:
        row = (f"`{spelling(parameter)}`", flag_help(parameter))
        if row in described and not parameter.required:
            repeated[described[row]].append(parameter.opts[0])
            continue
        described.setdefault(row, name)
        heading = Heading.ARGUMENTS if is_argument(parameter) else parameter.rich_help_panel
        sections[heading or Heading.GENERAL].append(row)

    rows = [row for heading in Heading for row in sections[heading]]
    if sections[Heading.MAIN] and len(rows) > MANY_PARAMETERS:
        blocks += [table([heading, ""], sections[heading]) for heading in Heading if sections[heading]]
    else:
        blocks.append(table(["Arguments and options", ""], rows))
    for other, flags in repeated.items():
        blocks.append(f"As for {link(other)}: {code_list(flags)}.")
    return blocks


def commands_page() -> list[str]:
    commands = dict(all_commands("bitwright", typer.main.get_command(cli.app)))
    blocks = [
        "# Commands",
        "Each command prints this with `--help`. `bitwright --version` prints the release.",
        " · ".join(map(link, commands)),
    ]
    described = {}
    for name, command in commands.items():
        blocks += command_blocks(name, command, described)
    return blocks


# The Python API


def default_text(value: object) -> str:
    if isinstance(value, enum.Enum):
        return f"{type(value).__name__}.{value.name}"
    if value is None or isinstance(value, int | float | str | tuple):
        return repr(value).replace("'", '"')
    return "..."


def parameters_of(item) -> dict[str, inspect.Parameter]:
    if not callable(item) or (inspect.isclass(item) and issubclass(item, BaseException | enum.Enum)):
        return {}
    parameters = inspect.signature(item).parameters
    return {name: parameters[name] for name in parameters if name != "self" and not name.startswith("_")}


def parameter_text(parameter: inspect.Parameter) -> str:
    stars = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}.get(parameter.kind, "")
    if parameter.default is parameter.empty:
        return stars + parameter.name
    return f"{parameter.name}={default_text(parameter.default)}"


def signature(name: str, item) -> str:
    positional = []
    keywords = []
    for parameter in parameters_of(item).values():
        group = keywords if parameter.kind >= parameter.KEYWORD_ONLY else positional
        group.append(parameter_text(parameter))
    if len(keywords) > MANY_PARAMETERS:
        keywords = ["..."]
    has_star = any(text.startswith("*") for text in positional + keywords[:1])
    if keywords and not has_star:
        keywords.insert(0, "*")
    return f"{name}({', '.join(positional + keywords)})"


def split_docstring(item) -> tuple[list[str], dict[str, str]]:
    """Return a docstring's paragraphs, and the body of each section such as `Args:`."""
    text = inspect.cleandoc(item.__doc__ or "")
    prose, *parts = SECTION_TITLE.split(text)
    paragraphs = [one_line(paragraph) for paragraph in prose.split("\n\n") if paragraph.strip()]
    return paragraphs, dict(zip(parts[::2], parts[1::2], strict=True))


def entries(body: str) -> dict[str, str]:
    _, *parts = re.split(r"^    (\**\w[\w, ]*): ", body, flags=re.M)
    return dict(zip(parts[::2], map(one_line, parts[1::2]), strict=True))


def entry_list(name: str, item, meanings: Mapping[str, str], described: dict[tuple[str, str], str]) -> str:
    """List parameters and attributes. `described` maps each entry on the page to the item that has it."""
    parameters = parameters_of(item)
    titles = {key: key for key in meanings}
    for key, parameter in parameters.items():
        if key in meanings and parameter.default is not None:
            titles[key] = parameter_text(parameter)

    by_first_item = defaultdict(list)
    for key, meaning in meanings.items():
        first_item = described.setdefault((titles[key], meaning), name)
        by_first_item[first_item].append(key)
    references = []
    referred = set()
    for other, keys in by_first_item.items():
        if other != name and len(keys) > MANY_PARAMETERS:
            references.append(f"- {code_list(keys)}: As for {link(other)}.")
            referred.update(keys)

    by_meaning = defaultdict(list)
    for key, meaning in meanings.items():
        if key not in referred:
            by_meaning[meaning].append(titles[key])
    bullets = [f"- {code_list(group)}: {meaning}" for meaning, group in by_meaning.items()]
    return "\n".join(bullets + references)


def docstring_blocks(name: str, item, described: dict[tuple[str, str], str]) -> list[str]:
    """Turn a docstring into paragraphs of Markdown."""
    paragraphs, sections = split_docstring(item)
    meanings = {}
    outcomes = []
    for title, body in sections.items():
        if title in ("Returns", "Yields"):
            outcomes.append(f"{title}: {one_line(body)}")
        elif title in ("Raises", "Warns"):
            for error, cause in entries(body).items():
                if error not in USUAL_ERRORS:
                    outcomes.append(f"{title} `{error}`: {cause}")
        else:
            meanings |= entries(body)
    blocks = [*paragraphs, entry_list(name, item, meanings, described), *outcomes]
    return [block for block in blocks if block]


def own_members(kind: type) -> dict[str, object]:
    """Find the public methods and properties that bitwright gives a class, in the order of its source."""
    members = {}
    for base in kind.__mro__:
        # What comes from another public class is described there.
        is_public_parent = base is not kind and base in public_items().values()
        if is_public_parent:
            break
        if not base.__module__.startswith("bitwright"):
            continue
        for name, member in vars(base).items():
            is_method = inspect.isfunction(member) or isinstance(member, classmethod | staticmethod)
            if name.startswith("_") or name in members:
                continue
            if is_method:
                members[name] = getattr(kind, name)
            elif isinstance(member, property | cached_property):
                members[name] = member
    return members


def member_blocks(name: str, kind: type, described: dict[tuple[str, str], str]) -> list[str]:
    """Describe a class's members. Those with a docstring of one paragraph share a table."""
    rows = []
    blocks = []
    for member_name, member in own_members(kind).items():
        title = signature(member_name, member) if callable(member) else member_name
        paragraphs = docstring_blocks(name, member, described)
        if len(paragraphs) > 1:
            blocks += [f"#### {name}.{member_name}", f"`{title}`", *paragraphs]
        else:
            rows.append([f"`{title}`", "".join(paragraphs)])
    if rows:
        blocks.insert(0, table(["Member", ""], rows))
    return blocks


def public_items() -> dict[str, object]:
    items = {name: getattr(bitwright, name) for name in bitwright.__all__}
    items |= {f"boost.{name}": getattr(boost, name) for name in boost.__all__}
    return items | {f"boost.dask.{name}": getattr(dask, name) for name in dask.__all__}


def python_page() -> list[str]:
    items = public_items()
    unplaced = set(items).difference(" ".join(API_SECTIONS.values()).split())
    if unplaced:
        raise SystemExit(f"Add {code_list(sorted(unplaced))} to API_SECTIONS in {__file__}.")
    contents = [f"- {title}: {', '.join(map(link, names.split()))}" for title, names in API_SECTIONS.items()]
    blocks = [
        "# Python API",
        "Import these from `bitwright`, `bitwright.boost` or `bitwright.boost.dask`. "
        "All other modules may change.",
        "Bad input raises `InputError`, and a failed write `OutputError`. `help` gives each one's causes.",
        "\n".join(contents),
    ]
    described = {}
    for title, names in API_SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names.split():
            item = items[name]
            blocks.append(f"### {name}")
            if parameters_of(item):
                blocks.append(f"`{signature(name, item)}`")
            blocks += docstring_blocks(name, item, described)
            if isinstance(item, enum.EnumType) and "Attributes:" not in (item.__doc__ or ""):
                blocks.append(f"Values: {code_list(list(item.__members__))}.")
            if inspect.isclass(item):
                blocks += member_blocks(name, item, described)
    return blocks


# The reports' keys


@dataclass(frozen=True)
class Key:
    owner: str
    """The TypedDict that declares it."""
    name: str
    annotation: str
    meaning: str


def declared_keys() -> dict[str, list[Key]]:
    """Read each TypedDict's keys from the source, since Python drops the docstring under a key."""
    declared = {}
    for node in ast.parse(inspect.getsource(report_types)).body:
        if isinstance(node, ast.ClassDef):
            keys = []
            for base in node.bases:
                keys += declared.get(ast.unparse(base), [])
            for line, below in zip(node.body, node.body[1:], strict=False):
                if isinstance(line, ast.AnnAssign):
                    annotation = ast.unparse(line.annotation)
                    keys.append(Key(node.name, line.target.id, annotation, one_line(below.value.value)))
            declared[node.name] = keys
        elif isinstance(node, ast.Assign) and ast.unparse(node.value).startswith("TypedDict("):
            owner, fields = node.value.args
            declared[owner.value] = []
            for name, annotated in zip(fields.keys, fields.values, strict=True):
                annotation, meaning = annotated.slice.elts
                declared[owner.value].append(
                    Key(owner.value, name.value, ast.unparse(annotation), meaning.value)
                )
    return declared


def key_rows(
    kind: str, path: str, root: str, declared: Mapping[str, list[Key]], described: dict[Key, tuple[str, str]]
) -> list[list[str]]:
    """List the keys of one TypedDict, and of those inside it.

    Args:
        kind: The TypedDict's name.
        path: What leads to it, such as `accuracy.judges[].`.
        root: The TypedDict at the start of that path.
        declared: The keys of each TypedDict.
        described: The root and the path at which each key is on the page already.
    """
    rows = []
    repeated = defaultdict(list)
    for key in declared[kind]:
        if key in described:
            repeated[described[key]].append(key.name)
            continue
        described[key] = (root, path)
        inner = next((word for word in re.findall(r"\w+", key.annotation) if word in declared), None)
        annotation = re.sub(r"\b[A-Z](?!one\b)\w+", "dict", key.annotation)
        rows.append([f"`{path}{key.name}`", f"`{annotation}`", key.meaning])
        if inner:
            step = "[]." if key.annotation.startswith("list") else "."
            rows += key_rows(inner, path + key.name + step, root, declared, described)

    references = []
    for (other_root, other_path), names in repeated.items():
        place = REPORT_SECTIONS[other_root].lower()
        if other_path:
            place = f"`{other_path.rstrip('.')}`" + ("" if other_root == root else f" of {place}")
        references.append(f"As in {place}: {code_list(names)}.")
    if references:
        rows.insert(0, [f"`{path}*`", "", " ".join(references)])
    return rows


def report_keys_page() -> list[str]:
    paragraphs, _ = split_docstring(report_types)
    blocks = ["# Report keys", *paragraphs, "`[]` stands for each item of a list."]
    declared = declared_keys()
    described = {}
    for kind, title in REPORT_SECTIONS.items():
        summary, _ = split_docstring(getattr(report_types, kind))
        rows = key_rows(kind, "", kind, declared, described)
        blocks += [f"## {title}", *summary, table(["Key", "Type", ""], rows)]
    return blocks


def pages() -> dict[Path, str]:
    """Return the text that each page should have."""
    makers = {"commands.md": commands_page, "python.md": python_page, "report-keys.md": report_keys_page}
    return {FOLDER / name: "\n\n".join([NOTICE, *make()]) + "\n" for name, make in makers.items()}


if __name__ == "__main__":
    for path, text in pages().items():
        path.write_text(text, "utf-8")
        print(f"Wrote {path}")
