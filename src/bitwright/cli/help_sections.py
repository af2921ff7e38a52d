"""Groups a command's flags under headings in its `--help`."""

from enum import StrEnum
from typing import TYPE_CHECKING

from typer.core import TyperArgument, TyperCommand

if TYPE_CHECKING:
    from typer._click import Context, HelpFormatter


class Heading(StrEnum):
    """The headings, in the order that they are shown."""

    ARGUMENTS = "Arguments"
    MAIN = "Main options"
    ACCURACY = "Checking accuracy"
    SEARCH = "Steering the search"
    TARGET = "Where it must run"
    WORK = "Effort and reuse"
    TEXT = "Reading text and tables"
    IMAGES = "Reading images"
    OTHER_DATA = "Reading sound and other data"
    GENERAL = "General options"


class GroupedCommand(TyperCommand):
    """A command whose help has a section for each heading that its flags name.

    Typer does this only when it draws help with Rich, which is slow to import and reads brackets as markup.
    """

    def format_options(self, ctx: "Context", formatter: "HelpFormatter") -> None:
        sections: dict[str, list[tuple[str, str]]] = {heading: [] for heading in Heading}
        for parameter in self.get_params(ctx):
            row = parameter.get_help_record(ctx)
            if row is None:
                continue
            heading = getattr(parameter, "rich_help_panel", None) or Heading.GENERAL
            if isinstance(parameter, TyperArgument):
                heading = Heading.ARGUMENTS
            sections[heading].append(row)
        for heading, rows in sections.items():
            if rows:
                with formatter.section(heading):
                    formatter.write_dl(rows)
