"""Resource limits for data files. Each is far above normal use; docs/data.md lists them."""

from clipld.errors import InputError

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30

MAX_IMAGE_PIXELS = 160_000_000
MAX_FULL_SIZE_PIXELS = 64_000_000  # a larger image is reduced as soon as it is decoded
MAX_ASPECT_RATIO = 1_000  # resizing the shorter side would make the longer side enormous
MAX_CAPTION_BYTES = 32 * KB
MAX_ROW_BYTES = 4 * MB  # also applies to caption files, and to text members of shards
MAX_JSON_BYTES = 1 * GB  # a JSON document is parsed in memory
MAX_MEMBER_BYTES = 256 * MB  # a tar member
MAX_ROW_GROUP_BYTES = 2 * GB
MAX_IN_MEMORY_BYTES = 2 * GB  # encoded images whose source has no random access
MAX_PATTERN_FILES = 1_000_000


def format_bytes(size: int) -> str:
    unit, name = (GB, "GB") if size >= GB else (MB, "MB") if size >= MB else (KB, "KB")
    return f"{size / unit:,.4g} {name}"


def check_size(subject: str, size: int, limit: int, remedy: str = "Shorten it.") -> None:
    if size > limit:
        problem = f"{subject} is at least {size:,} bytes, over the limit of {format_bytes(limit)}"
        raise InputError(f"{problem}. {remedy}")
