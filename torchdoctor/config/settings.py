"""The settings, and what they come to once the flags have had their say."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from torchdoctor.config import values
from torchdoctor.diagnosis import baseline as baselines
from torchdoctor.diagnosis.policy import Policy
from torchdoctor.records.common import UsageError
from torchdoctor.records.job import Options, Preset, Target
from torchdoctor.source import repository, targets
from torchdoctor.source.paths import is_source, shown


@dataclass(frozen=True)
class Listed:
    """One of the configured targets."""

    target: str
    init: str | None = None
    inputs: tuple[str, ...] = ()


@dataclass(frozen=True)
class Settings:
    """Paths are relative to `root`, the folder of the file that they came from."""

    file: Path | None = None
    targets: tuple[Listed, ...] = ()
    exclude: tuple[str, ...] = ()
    device: tuple[str, ...] | None = None
    steps: int = Options.steps
    timeout: float = Options.timeout
    gpu: str | None = None
    gpu_memory: str | None = None
    select: tuple[str, ...] = ()
    ignore: tuple[str, ...] = ()
    fail_on: str = "warning"
    allow_unchecked: bool = False
    stand_in: bool | None = None
    baseline: str | None = None
    max_growth: str | None = None
    root: Path = field(default_factory=Path.cwd)

    def budget(self, gpu: str | None, gpu_memory: str | None) -> tuple[str | None, str | None]:
        """Either flag replaces both settings."""
        return (gpu, gpu_memory) if gpu or gpu_memory else (self.gpu, self.gpu_memory)

    def accepts(self, stand_in: bool | None) -> bool | None:
        return self.stand_in if stand_in is None else stand_in

    def policy(
        self,
        select: Sequence[str] | None = None,
        ignore: Sequence[str] | None = None,
        fail_on: str | None = None,
        allow_unchecked: bool | None = None,
    ) -> Policy:
        """`select` replaces the setting, and brings back what the settings ignore. `ignore` adds to the setting."""
        wanted = values.words(select)
        unwanted = *(name for name in self.ignore if name not in wanted), *values.words(ignore)
        allowed = self.allow_unchecked if allow_unchecked is None else allow_unchecked
        return Policy.parse(wanted or self.select, unwanted, fail_on or self.fail_on, allowed)

    def with_baseline(
        self,
        policy: Policy,
        path: str | None = None,
        without: bool = False,
        update: bool = False,
        max_growth: str | None = None,
    ) -> Policy:
        if without:
            if path or update or max_growth:
                raise UsageError("--no-baseline cannot go with --baseline, --update-baseline or --max-growth")
            return policy
        limit = max_growth if max_growth is not None else self.max_growth
        allowed = None if limit is None else values.share(limit)
        file = Path(path).absolute() if path else self.root / (self.baseline or baselines.NAME)
        if update and not file.exists():
            known = baselines.Baseline(file)
        elif path or self.baseline or limit or file.exists():  # a limit with nothing to compare must not pass
            known = baselines.load(file)
        else:
            return policy
        return replace(policy, baseline=known, update_baseline=update, max_growth=allowed)

    def expand(self, arguments: Sequence[str]) -> list[Target]:
        """The command line's targets, else those that are configured, else the working folder."""
        if arguments or not self.targets:
            return self._included(targets.expand(arguments))
        try:
            return self._included(targets.expand([self._located(listed.target) for listed in self.targets]))
        except UsageError as error:
            raise UsageError(f"{shown(str(self.file))}: `targets`: {error}") from None

    def presets(self) -> tuple[Preset, ...]:
        """They hold however the model is reached: by name, by its file, or in a folder."""
        presets = []
        for listed in self.targets:
            if listed.init is not None or listed.inputs:
                try:
                    found = targets.expand([self._located(listed.target)])
                except UsageError:  # `expand` says so, when it is asked for
                    continue
                presets += [Preset(os.path.realpath(t.file), t.name, listed.init, listed.inputs) for t in found]
        return tuple(presets)

    def _located(self, target: str) -> str:
        """A dotted module is left as it is, unless it lies under the root."""
        place, colon, name = target.replace("\\", "/").rpartition(":")
        if not (colon and name.isidentifier()):
            return shown(str(self.root / target.replace("\\", "/")))
        if (self.root / place).exists() or is_source(place):
            return f"{shown(str(self.root / place))}:{name}"
        module = self.root / place.replace(".", "/")
        files = (file for file in (module.with_name(f"{module.name}.py"), module / "__init__.py") if file.is_file())
        return next((f"{shown(str(file))}:{name}" for file in files), target)

    def _included(self, found: list[Target]) -> list[Target]:
        """A file that is asked for by name is never excluded."""
        if not self.exclude:
            return found
        import pathspec

        excluded = pathspec.GitIgnoreSpec.from_lines(self.exclude).match_file
        return [t for t in found if not (t.searched and excluded(repository.path_from(self.root, t.file)))]
