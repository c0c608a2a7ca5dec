"""Forks daemons from the zygote, with a mutation if one is named."""

from importlib import import_module

from tests.support.forking import ForkedDaemon, ForkingSandbox, _context, _serve


class _Mutant(ForkedDaemon):
    def __init__(self, *arguments: object) -> None:
        self._process = _context.Process(target=_mutate_and_serve, args=arguments)
        self._process.start()
        self.pid = self._process.pid


class MutantSandbox(ForkingSandbox):
    mutation: str | None = None

    def launch(self, *flags: str) -> ForkedDaemon:
        if self.mutation is None:
            return super().launch(*flags)
        self.log_file.touch()
        return _Mutant(self.mutation, flags, self.environment, self.log_file)


def _mutate_and_serve(mutation: str, *arguments: object) -> None:
    getattr(import_module("tests.rigs.model.mutations"), mutation)()
    _serve(*arguments, pid_namespace=False, own_proc=False, fork_workers=True)
