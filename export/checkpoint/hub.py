"""Fetching files from the Hugging Face hub, into its own cache."""

from pathlib import Path

import huggingface_hub
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils.tqdm import are_progress_bars_disabled, disable_progress_bars, enable_progress_bars

from foretree.runtime.errors import ForetreeError


def download(name: str, patterns: list[str], revision: str | None, progress: bool) -> Path:
    """Returns the snapshot's folder, which is named for its commit."""
    hide = not progress and not are_progress_bars_disabled()
    if hide:
        disable_progress_bars()
    try:
        return Path(huggingface_hub.snapshot_download(name, revision=revision, allow_patterns=patterns))
    except hub_errors.GatedRepoError as error:
        raise ForetreeError(f"{name} is gated: accept its terms on huggingface.co, and log in") from error
    except hub_errors.RevisionNotFoundError as error:
        raise ForetreeError(f"{name} has no revision {revision!r}: name a branch, a tag or a commit") from error
    except Exception as error:  # the hub client passes on whatever its HTTP library raises
        at = f" at revision {revision!r}" if revision else ""
        if _is_refusal(error):
            raise ForetreeError(
                f"there is no folder {name}, and huggingface.co has no such model for you{at}: "
                "check the spelling, or log in if it is private"
            ) from error
        cause = str(error).strip().partition("\n")[0]
        raise ForetreeError(f"{name} is no folder, and fetching it from the hub{at} failed: {cause}") from error
    finally:
        if hide:
            enable_progress_bars()


def _is_refusal(error: BaseException | None) -> bool:
    """The hub answers 401 for a name that does not exist, and the client may wrap that in advice on connections."""
    if error is None:
        return False
    return getattr(getattr(error, "response", None), "status_code", None) in (401, 403, 404) or _is_refusal(
        error.__cause__
    )
