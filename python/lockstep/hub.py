"""Fetches the files that a job needs from the Hugging Face Hub, into huggingface_hub's cache.

Files are asked for one by one, since a repository may hold the same weights in several formats, and
a mirror may not list it.
"""

import contextlib
import ctypes
import io
import json
import logging
import re
import shlex
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from lockstep.errors import Error, needing
from lockstep.tokenizer import LIBRARIES, VOCABULARIES

# With VOCABULARIES, these are all that core/data/tokenizer.cc takes from a folder.
TOKENIZER_FILES = (
    "tokenizer_config.json",
    "chat_template.jinja",
    "chat_template.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
)
OLDEST_LIBRARY = (1, 5)  # Of huggingface_hub, as in pyproject.toml.
# huggingface_hub marks a file as absent only if the 404 names the commit, which a mirror's may not.
# Our own mark has this suffix, so that no other program takes a mirror's word.
ABSENT_SUFFIX = ".lockstep"
TEMPLATES_FOLDER = "additional_chat_templates"
WHOLE_WEIGHTS, WEIGHTS_INDEX = "model.safetensors", "model.safetensors.index.json"
SECONDS_BETWEEN_REPORTS = 3
PR_SET_PDEATHSIG = 1


class Repository:
    """One revision of a model. The first file that is found pins it to a commit.

    If the Hub does not serve it, the cache's files are all that there is.
    """

    def __init__(self, name: str, revision: str, cache: str) -> None:
        with needing(LIBRARIES):
            import huggingface_hub
            import huggingface_hub.constants
            import huggingface_hub.errors
        self._hub: Any = huggingface_hub
        _check_version(huggingface_hub.__version__)
        if not self.is_offline():
            _check_credentials(huggingface_hub.constants.ENDPOINT, huggingface_hub.get_token())
        for handler in logging.getLogger("huggingface_hub").handlers:
            handler.setFormatter(_LogWithoutLogin())
        self.name, self.revision, self._cache = name, revision, cache
        self._is_served = False
        self.trouble: Exception | None = None  # Why the Hub does not serve it.

    def has_cached(self, file: str) -> bool:
        return isinstance(self._look_in_cache(file), str)

    def is_unknown(self, file: str) -> bool:
        """Whether the cache has neither the file nor a mark that it is absent."""
        return all(self._look_in_cache(name) is None for name in (file, file + ABSENT_SUFFIX))

    def remember_absent(self, file: str) -> None:
        """Marks the file as absent if the Hub has not given it, and the cache has no such mark."""
        if self._is_served and self._look_in_cache(file) is None:
            model = Path(self._cache, "--".join(["models", *self.name.split("/")]))
            mark = model / ".no_exist" / self.revision / (file + ABSENT_SUFFIX)
            with contextlib.suppress(OSError):  # The cache may be another user's.
                mark.parent.mkdir(parents=True, exist_ok=True)
                mark.touch()

    def find(self, file: str) -> Path | None:
        """Gives None if the repository has no such file."""
        found = self._look_in_cache(file)
        is_settled = found is not None and re.fullmatch("[0-9a-f]{40}", self.revision)
        if not is_settled and self._ask_once(file):
            found = self._download(file)
        if not isinstance(found, str):
            return None
        self.revision = Path(found).parents[file.count("/")].name
        return Path(found)

    def require(self, *files: str, advice: str) -> Path:
        """Gives the first of `files` that the repository has."""
        for file in files:
            if path := self.find(file):
                return path
        if self.trouble is not None:
            raise Error(self.explain(self.trouble, files[0]))
        revision = "" if self.revision == "main" else f"@{self.revision}"
        raise Error(f"the Hub has no {files[0]} in {self.name}{revision}; {advice}")

    def list_folder(self, folder: str) -> list[str]:
        """It is empty if the cache has settled all the files so far, as it then has these too."""
        if not self._is_served:
            return []
        try:
            entries = self._hub.list_repo_tree(self.name, folder, revision=self.revision)
            return [entry.path for entry in entries]
        except Exception as error:
            response = getattr(error, "response", None)
            if response is not None and response.status_code in (403, 404):
                return []  # There is none, or this is a mirror.
            raise Error(self.explain(error, folder)) from None

    def is_offline(self) -> bool:
        return bool(self._hub.constants.HF_HUB_OFFLINE)

    def explain(self, error: BaseException, file: str) -> str:
        errors, hub = self._hub.errors, _without_login(self._hub.constants.ENDPOINT)
        error = self._root_of(error)
        has_token = self._hub.get_token() is not None
        log_in = "set HF_TOKEN to your token, or run hf auth login"
        if self.is_offline():
            return (
                f"HF_HUB_OFFLINE is set, and {self._cache} has no {file} of {self.name}; "
                "run this once without that variable"
            )
        if isinstance(error, errors.GatedRepoError):
            then = "with the account of your token" if has_token else f"and then {log_in}"
            return f"{self.name} is gated; ask for access at {hub}/{self.name}, {then}"
        if isinstance(error, errors.RevisionNotFoundError):
            return (
                f"{self.name} has no revision {self.revision}; "
                "after the @, write a branch, a tag or a commit"
            )
        if isinstance(error, errors.RepositoryNotFoundError):
            private = "use a token that may read it" if has_token else log_in
            return (
                f"{hub} has no model {self.name}; check the spelling or, for a private model, "
                f"{private}"
            )
        if isinstance(error, errors.HfHubHTTPError):
            status = error.response.status_code
            advice = {
                401: f"the token is not valid, so {log_in}",
                403: "check the spelling, and that your token may read the model",
            }.get(status, "try again later")
            return f"{hub} answers {status} for {file} of {self.name}; {advice}"
        if isinstance(error, OSError) and error.errno is not None:
            return (
                f"cannot keep {file} of {self.name} in {self._cache} ({error.strerror}); "
                "mend that, or set HF_HUB_CACHE to another folder"
            )
        return (
            f"cannot get {file} of {self.name} from {hub} ({_first_line(error)}); "
            "check the network, or download the model elsewhere and name its folder"
        )

    def _look_in_cache(self, file: str) -> object:
        """Gives a path, or None if the cache does not know, or a mark that the file is absent."""
        return self._hub.try_to_load_from_cache(self.name, file, self._cache, self.revision)

    def _ask_once(self, file: str) -> bool:
        """Whether the Hub serves the model. A download would retry for half a minute first."""
        if not self._is_served and self.trouble is None:
            try:
                url = self._hub.hf_hub_url(self.name, file, revision=self.revision)
                self._hub.get_hf_file_metadata(url)
            except Exception as error:  # Those of the network are of huggingface_hub's HTTP client.
                self.trouble = None if self._means_absent(error) else error
            self._is_served = self.trouble is None
        return self._is_served

    def _download(self, file: str) -> object:
        try:
            return self._hub.hf_hub_download(
                self.name,
                file,
                revision=self.revision,
                cache_dir=self._cache,
                tqdm_class=_progress_lines(f"{file} of {self.name}"),
            )
        except Exception as error:
            if self._means_absent(error):
                return None
            raise Error(self.explain(error, file)) from None

    def _root_of(self, error: BaseException) -> BaseException:
        wraps = isinstance(error, self._hub.errors.LocalEntryNotFoundError)
        return error.__cause__ if wraps and error.__cause__ is not None else error

    def _means_absent(self, error: BaseException) -> bool:
        """A mirror's 404 may lack the header that says what was not found."""
        errors = self._hub.errors
        root: Any = self._root_of(error)
        return (
            isinstance(root, errors.HfHubHTTPError)
            and not isinstance(root, errors.RepositoryNotFoundError | errors.RevisionNotFoundError)
            and root.response.status_code == 404
        )


def _check_version(version: str) -> None:
    if tuple(map(int, re.findall("[0-9]+", version)[:2])) < OLDEST_LIBRARY:
        python, oldest = shlex.quote(sys.executable), ".".join(map(str, OLDEST_LIBRARY))
        raise Error(
            f"{python} has huggingface_hub {version}, but {oldest} or later is needed; "
            f"run {python} -m pip install --upgrade huggingface_hub {LIBRARIES}"
        )


def _check_credentials(endpoint: str, token: str | None) -> None:
    """The HTTP client would refuse these too, but would quote the secret."""
    if token and not (token.isascii() and token.isprintable()):
        raise Error(
            "your Hugging Face token has a control character or one that is not ASCII; "
            "set HF_TOKEN again, or run hf auth login"
        )
    try:
        _ = urlsplit(endpoint).port
    except ValueError:
        raise Error(
            "HF_ENDPOINT is not a valid address; check its port, and percent-encode any password"
        ) from None


def _without_login(text: str) -> str:
    """Removes the user and password from each address."""
    return re.sub(r"(?<=://)[^/\n]*@", "", text)


class _LogWithoutLogin(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return _without_login(super().format(record))


def _first_line(error: BaseException) -> str:
    return _without_login(str(error)).strip().partition("\n")[0] or type(error).__name__


def _progress_lines(what: str) -> type:
    """Gives a tqdm that prints whole lines, since the program passes on no control codes."""
    from tqdm import tqdm

    class Lines(tqdm):
        def __init__(self, **options: Any) -> None:
            self._said = ""
            options |= {
                "file": io.StringIO(),
                "disable": (options.get("total") or 0) < 1 << 20,
                "miniters": 1,
                "mininterval": SECONDS_BETWEEN_REPORTS,
                "bar_format": "Downloading {desc}: {n_fmt}B of {total_fmt}B",
                "desc": what,
            }
            super().__init__(**options)

        def update_transfer(self, count: int) -> None:
            """With this method and the next, a download through Xet makes no second bar."""

        def set_transfer_postfix_str(self, text: str, refresh: bool = True) -> None:
            pass

        def display(self, msg: str | None = None, pos: int | None = None) -> bool:
            if (line := str(self)) != self._said:
                print(line, file=sys.stderr, flush=True)
            self._said = line
            return False

    return Lines


def _check_template_is_settled(repository: Repository) -> None:
    """A cache that lacks the chat template must not pass for a model that has none."""
    if repository.has_cached("chat_template.jinja"):
        return
    if settings := repository.find("tokenizer_config.json"):
        # The tokenizer reports a damaged file.
        with contextlib.suppress(ValueError, AttributeError):
            if json.loads(settings.read_bytes()).get("chat_template"):
                return
    for file in ("tokenizer_config.json", "chat_template.jinja"):
        repository.remember_absent(file)
        if repository.trouble is not None and repository.is_unknown(file):
            raise Error(
                "the cache does not say whether the model has a chat template: "
                + repository.explain(repository.trouble, file)
            )


def _fetch_tokenizer_files(repository: Repository) -> None:
    for file in ("generation_config.json", *TOKENIZER_FILES):
        repository.find(file)
    for file in repository.list_folder(TEMPLATES_FOLDER):
        if file.endswith(".jinja"):
            repository.find(file)
    # These come last, so that an interrupted download leaves no tokenizer rather than half of one.
    for file in reversed(VOCABULARIES):
        repository.find(file)
    if any(map(repository.has_cached, VOCABULARIES)):
        _check_template_is_settled(repository)


def _fetch_settings(repository: Repository) -> None:
    repository.require(
        "config.json", advice="check the name; an adapter's goes under model.adapter"
    )
    repository.find("preprocessor_config.json")
    _fetch_tokenizer_files(repository)


def _fetch_tokenizer(repository: Repository) -> None:
    repository.find("config.json")
    _fetch_tokenizer_files(repository)
    repository.require(*VOCABULARIES, advice="name a model that has a tokenizer")


def _fetch_weights(repository: Repository) -> None:
    forms = [WHOLE_WEIGHTS, WEIGHTS_INDEX]
    path = repository.require(
        *(reversed(forms) if repository.has_cached(WEIGHTS_INDEX) else forms),
        advice="Lockstep reads no other format, so save the model as safetensors in a folder",
    )
    if path.name == WHOLE_WEIGHTS:
        return
    try:
        shards = sorted(set(json.loads(path.read_bytes())["weight_map"].values()))
    except (ValueError, LookupError, TypeError, AttributeError):
        return  # The program reads the index too, and says what is wrong with it.
    for shard in shards:
        if isinstance(shard, str) and "/" not in shard:
            repository.require(shard, advice="its index lists that file, so tell its owner")


def _fetch_adapter(repository: Repository) -> None:
    # The program takes the config as the sign that both are there.
    for file in ("adapter_model.safetensors", "adapter_config.json"):
        repository.require(file, advice="name an adapter that PEFT has saved as safetensors")


PARTS: dict[str, Callable[[Repository], None]] = {
    "settings": _fetch_settings,
    "tokenizer": _fetch_tokenizer,
    "weights": _fetch_weights,
    "adapter": _fetch_adapter,
}


def unwind_when_orphaned() -> None:
    """Makes the program's end an exception here, on which a download removes its partial file.

    By default the program's children are killed with it. This holds for the whole process.
    """
    signal.signal(signal.SIGRTMIN, signal.default_int_handler)  # The usual ones are blocked.
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGRTMIN))


def fetch(name: str, revision: str, part: str, cache: str) -> str:
    """Fetches one of PARTS, and gives the commit that `revision` stands for."""
    repository = Repository(name, revision or "main", cache)
    PARTS[part](repository)
    if repository.trouble is not None and not repository.is_offline():
        print(
            f"Note: only the cache's files of {name} are used, as the Hub does not serve it now "
            f"({_first_line(repository.trouble)})",
            file=sys.stderr,
            flush=True,
        )
    return repository.revision
