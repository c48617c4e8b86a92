"""Local paths and fsspec URLs, such as s3://bucket/icu, for datasets, models and inputs."""

import shutil
from pathlib import Path
from typing import Annotated, Any, cast

from tyro.constructors import PrimitiveConstructorSpec

from efficare.utils.errors import InputError


def parse_location(path: str | Path) -> Path:
    """Return a `Path` for a local path, or a `UPath` with the same interface for a URL."""
    if not isinstance(path, str) or "://" not in path:
        return Path(path) if isinstance(path, str) else path
    from upath import UPath

    # Other processes write to the same store, so directory listings must not be cached.
    return cast(Path, UPath(path, use_listings_cache=False))


Location = Annotated[
    Path,
    PrimitiveConstructorSpec(
        nargs=1,
        metavar="PATH|URL",
        instance_from_str=lambda arguments: parse_location(arguments[0]),
        is_instance=lambda path: hasattr(path, "iterdir"),
        str_from_instance=lambda path: [str(path)],
    ),
]


def is_url(path: Path) -> bool:
    return not isinstance(path, Path)


def require_access(path: Path) -> None:
    """Raise if a URL is inaccessible. fsspec reports denied access as a missing path, so check this first."""
    remote: Any = path
    try:
        if is_url(path):
            remote.fs.ls(remote.path)
    except FileNotFoundError:
        pass
    except Exception as error:  # exception types differ between storage clients
        cause = str(error).partition("\n")[0] or type(error).__name__
        raise InputError(f"{path} cannot be reached ({cause}); check the credentials and the endpoint") from None


def get_arrow_arguments(path: Path) -> dict[str, Any]:
    """Return the keyword arguments that Arrow readers need to open `path`."""
    remote: Any = path
    return {"source": remote.path, "filesystem": remote.fs} if is_url(path) else {"source": path}


def remove_directory(path: Path) -> None:
    remote: Any = path
    if not is_url(path):
        shutil.rmtree(path, ignore_errors=True)
    elif path.exists():
        remote.fs.rm(remote.path, recursive=True)
