"""The progress bar of long work."""

from tqdm.auto import tqdm


def progress_bar(name: str, unit: str, enabled: bool, total: int | None = None) -> tqdm:
    """It appears only once the work has proved slow, and leaves nothing behind."""
    return tqdm(desc=name, unit=f" {unit}", total=total, disable=not enabled, delay=2.0, leave=False)
