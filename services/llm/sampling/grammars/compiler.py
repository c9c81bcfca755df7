"""Compiling and caching grammars, so that none can stall or crash the LLM.

llguidance cannot be interrupted, and a grammar's length says little about its cost: a schema of 4 KB can take minutes,
and a long chain of rules overflows the stack. So each new grammar first has a trial in a child process. One that
passes is compiled again in this process, where masks cost least. Any other stays in a child process.
"""

import asyncio
import math
import threading
from collections import OrderedDict
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from weakref import WeakValueDictionary

from llguidance import LLTokenizer

from foveal.checkpoint import Checkpoint
from foveal.formats.grammar import as_lark, check_quickly
from foveal.formats.tokenizer_files import TokenizerFiles
from foveal.formats.vocabulary import portable_loader
from foveal.records import Grammar
from foveal.resources.cancellation import raise_if_cancelled
from foveal.resources.process import Process, ProcessDied
from foveal.rpc.threads import FairThreadPool, off_loop
from foveal.services.llm.sampling.grammars.isolated import (
    CRASHED,
    AnyMatcher,
    GrammarHost,
    IsolatedMatcher,
    isolated_matchers,
)
from foveal.services.llm.sampling.grammars.matcher import Matcher, compile_lark, refusal

# The state at a grammar's start, or the process that has it. None marks a grammar that has only failed its trial.
Compiled = Matcher | Process | None

_CACHED_GRAMMARS = 32  # A batch job often uses one schema for all its requests.
_CACHED_PROCESSES = 2  # Of those grammars. A slow one can hold a great deal of memory.
_TRIAL_SECONDS = 0.3  # Of CPU time. It bounds the work that can go on in this process after a client has hung up.
_TRIAL_STACK_BYTES = 2**20  # Well under a thread's in this process.
_SLOW_STACK_BYTES = 2**24


class GrammarCompiler:
    """`threads` is the number of new grammars that are tried and compiled at once."""

    def __init__(self, checkpoint: Checkpoint, vocabulary_size: int, threads: int = 1) -> None:
        self._make_loader: Callable[[], Callable[[], LLTokenizer]]
        if "tokenizer" in vars(checkpoint) and not checkpoint.uses_mistral_tokenizer:  # It is loaded already.
            self._make_loader = partial(portable_loader, checkpoint, vocabulary_size)
        else:
            self._make_loader = partial(_loader_from_files, TokenizerFiles(checkpoint), vocabulary_size)
        self._loaded: tuple[LLTokenizer, Callable[[], LLTokenizer]] | None = None
        self._template: Process | None = None  # It holds only the vocabulary, and each trial is a fork of it.
        self._starting = threading.RLock()
        self._cache: OrderedDict[Grammar, Compiled] = OrderedDict()
        self._cache_lock = threading.Lock()
        self._trial_threads = FairThreadPool({math.inf: threads})
        self._slow_turns: WeakValueDictionary[bytes, asyncio.Lock] = WeakValueDictionary()  # By client.

    def preload(self) -> None:
        """Load the vocabulary before any traffic, because that holds the GIL and would pause every stream.

        The template process loads its own copy in the background.
        """
        with suppress(Exception):  # The model may still serve without grammars, and a request with one gets the error.
            self._template = Process.spawn(GrammarHost, self._load()[1])

    async def matchers(self, grammar: Grammar, count: int, client: bytes = b"") -> list[AnyMatcher]:
        size = len(grammar.json_schema or grammar.regex or grammar.lark or "")
        compiled = self._cached(grammar)
        if not compiled:
            await off_loop(size, check_quickly, grammar)
            compiled = await self._trial_threads.run(0, self._try, grammar)
        if not compiled:
            async with self._slow_turns.setdefault(client, asyncio.Lock()):
                compiled = self._cached(grammar) or await FairThreadPool({math.inf: 1}).run(0, self._isolate, grammar)
        return await off_loop(size, self._copies, grammar, compiled, count)

    def vocabulary(self) -> LLTokenizer:
        """This takes up to a second, unless it is loaded."""
        return self._load()[0]

    @staticmethod
    def release(matchers: list[AnyMatcher]) -> None:
        """End a request's child process, if it has one, without waiting for the garbage collector."""
        if matchers and isinstance(matchers[0], IsolatedMatcher):
            matchers[0].process.close()

    def close(self) -> None:
        """End the child processes, except those of requests that are still running."""
        with self._cache_lock:
            self._cache.clear()
        self._template = None

    def _try(self, grammar: Grammar) -> Compiled:
        with self._cache_lock:
            if grammar in self._cache:
                return self._cache[grammar]
        vocabulary, _ = self._load()
        try:
            with closing(self._fork()) as trial:
                lark = trial.call("compile", grammar, cpu_seconds=_TRIAL_SECONDS, stack_bytes=_TRIAL_STACK_BYTES)
        except ProcessDied:
            self._remember(grammar, None)
            return None
        raise_if_cancelled()
        start = compile_lark(lark, vocabulary)
        self._remember(grammar, start)
        return start

    def _isolate(self, grammar: Grammar) -> Process:
        try:
            with ExitStack() as on_error:
                process = on_error.enter_context(closing(self._fork()))
                process.call("compile", grammar, stack_bytes=_SLOW_STACK_BYTES)
                on_error.pop_all()
        except ProcessDied:
            raise refusal(CRASHED) from None
        self._remember(grammar, process)
        return process

    def _copies(self, grammar: Grammar, compiled: Matcher | Process, count: int) -> list[AnyMatcher]:
        if isinstance(compiled, Process):
            end = self._load()[0].eos_token
            try:
                return [*isolated_matchers(compiled, count, end)]
            except ProcessDied:  # Something else has killed it.
                return [*isolated_matchers(self._isolate(grammar), count, end)]
        if compiled.is_fragile:  # The request gets a lexer of its own, so that its panic can fail no other.
            compiled = compile_lark(as_lark(grammar), self.vocabulary())
        elif compiled.is_broken():
            compiled = compile_lark(as_lark(grammar), self.vocabulary())
            self._remember(grammar, compiled)
        matchers: list[AnyMatcher] = []
        for _ in range(count):
            raise_if_cancelled()
            matchers.append(compiled.copy())
        return matchers

    def _load(self) -> tuple[LLTokenizer, Callable[[], LLTokenizer]]:
        """The vocabulary, and the function with which a child process loads it."""
        with self._starting:
            if not self._loaded:
                loader = self._make_loader()
                self._loaded = loader(), loader
                del self._make_loader
            return self._loaded

    def _fork(self) -> Process:
        with self._starting:
            if self._template:
                with suppress(ProcessDied):
                    return self._template.fork()
            self._template = Process.spawn(GrammarHost, self._load()[1])
            return self._template.fork()

    def _cached(self, grammar: Grammar) -> Compiled:
        with self._cache_lock:
            if grammar in self._cache:
                self._cache.move_to_end(grammar)
            return self._cache.get(grammar)

    def _remember(self, grammar: Grammar, compiled: Compiled) -> None:
        with self._cache_lock:
            self._cache[grammar] = compiled
            self._cache.move_to_end(grammar)
            in_processes = [key for key, value in self._cache.items() if isinstance(value, Process)]
            self._cache.update(dict.fromkeys(in_processes[:-_CACHED_PROCESSES]))
            if len(self._cache) > _CACHED_GRAMMARS:
                self._cache.popitem(last=False)


def _loader_from_files(files: TokenizerFiles, size: int) -> Callable[[], LLTokenizer]:
    with files.restored() as checkpoint:
        return portable_loader(checkpoint, size)
