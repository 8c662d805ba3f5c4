"""List the data files in a directory, and determine whether it is a set of images or a Parquet table."""

from collections.abc import Collection, Sequence
from pathlib import Path

IMAGE_EXTENSIONS = (".png", ".jpg", ".jpeg", ".webp")
PARQUET_EXTENSIONS = (".parquet", ".pq")


def is_image_directory(path: Path) -> bool:
    return path.is_dir() and bool(filter_by_extension(list_visible_files(path), IMAGE_EXTENSIONS))


def list_visible_files(directory: Path) -> list[Path]:
    """Return the sorted relative paths of all files under `directory`, except hidden files and macOS metadata."""
    paths = (path.relative_to(directory) for path in directory.rglob("*") if path.is_file())
    return sorted(path for path in paths if not any(part.startswith((".", "__MACOSX")) for part in path.parts))


def filter_by_extension(paths: Sequence[Path], extensions: Collection[str]) -> list[Path]:
    return [path for path in paths if path.suffix.lower() in extensions]


def describe_skipped_files(paths: Sequence[Path], selected_paths: Sequence[Path], format_names: str) -> list[str]:
    """Return a note about the `paths` that are not among `selected_paths`, or no note if there are none."""
    skipped_paths = sorted(set(paths).difference(selected_paths))
    if not skipped_paths:
        return []
    return [f"Skipped {len(skipped_paths):,} file(s) that are not {format_names}, such as {skipped_paths[0]}."]
