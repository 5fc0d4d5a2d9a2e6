"""The ways to release a hold, as data that each front end formats for its users."""

import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from impute_dask.io.manifest import HELD, Hold


@dataclass(frozen=True)
class Command:
    name: Literal["run", "reprocess", "forget"]
    arguments: tuple[str, ...]
    options: Mapping[str, str | Literal[True]]
    """Keyed by the name that the command line and the flows share. A flag has True."""

    def line(self) -> str:
        """The command as it can be pasted into a shell."""
        words = ["impute-dask", self.name, *self.arguments]
        for option, value in self.options.items():
            words += [f"--{option}"] if value is True else [f"--{option}", value]
        return " ".join(map(shell_quote, words))


@dataclass(frozen=True)
class Remedy:
    message: str
    """One sentence. It ends in a colon if a command follows."""
    command: Command | None = None


class AdviceFormatter:
    """Formats advice for the command line. Other front ends override its methods."""

    def text(self, message: str) -> str:
        """A message, which may name options of the command line."""
        return message

    def command(self, command: Command) -> str:
        return command.line()

    def remedy(self, remedy: Remedy) -> str:
        return (
            f"{remedy.message} {self.command(remedy.command)}" if remedy.command else remedy.message
        )


def remedies_for(partition: str, hold: Hold, input: str, output: str) -> list[Remedy]:
    """The alternatives that end the hold, the safest first. Any one of them is enough."""
    places = input, output
    repair = Remedy("Repair its files in the input, and the next run checks them again.")
    accept = Command("run", places, {"incremental": True, "accept": partition})
    if all(finding["check"] == "lost" for finding in hold["checks"]):
        restore = Remedy("Put its files back into the output from a backup.")
        return [restore, Remedy("Or, if there is none, give up what is lost:", accept)]
    match hold["release"]:
        case "accept":
            remedies = [repair, Remedy("Or publish it as it is:", accept)]
        case "refit":
            refit = Command("reprocess", places, {"refit": True, "accept": partition})
            remedies = [repair, Remedy("Or publish it as it is, under a new model:", refit)]
        case "repair":
            remedies = [repair]
        case "wait":
            message = "Rows may have moved between it and {!r}: it is released when that one is."
            remedies = [Remedy(message.format(hold["waits_for"]))]
    if any("copy" in file for file in hold["files"].values()):
        message = (
            "Its held files outlast the input in the output's held/ folder. Only if they were "
            "delivered again and published, or are not wanted, discard those once they have left:"
        )
        discard = Command("forget", (output,), {"partition": f"{HELD}/{partition}"})
        remedies.append(Remedy(message, discard))
    return remedies


def shell_quote(word: str) -> str:
    """Quotes for a POSIX shell. Unprintable characters are escaped, inside $'...'."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        char
        if char.isprintable() and char not in "'\\"
        else "".join(f"\\{byte:03o}" for byte in char.encode(errors="surrogateescape"))
        for char in word
    )
    return f"$'{''.join(escaped)}'"
