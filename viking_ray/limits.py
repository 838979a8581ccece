"""The stated limits. Input past one is refused before the work is done; docs/limits.md lists them."""

MIB = 2**20

ARCHIVE_BYTES = 2048 * MIB  # An upload, and what a zip expands to.
ARCHIVE_ENTRIES = 65_000
LISTING_BYTES = 32 * MIB  # The names and headers of an archive's entries.
FILE_BYTES = 64 * MIB
BODY_BYTES = 128 * MIB
PRIVACY_BYTES = 4 * MIB  # One user's privacy configs, with all their versions.
SESSION_BYTES = 32 * MIB  # One session's live messages.
SKILLS, SKILL_BYTES = 1_000, 32 * MIB  # In one request.
SKILL_FRONT_CHARS, SKILL_SECRETS = 16_000, 500
HEAD_BYTES = 64 * 1024  # A request's URL and headers.
JSON_VALUES = 1_000_000
WORK_BYTES = 256 * MIB  # The text in one answer of grep or find, and what one batch's appends read.
COPIED_ENTRIES = 100_000
RELATIONS = 1_000  # From one entry.
TAG_CHARS = 4_000  # All the tags of one entry.
SOURCE_CHARS = 8_000
NAME_BYTES = 255
DEPTH = 64
QUERY_CHARS = 32_000  # And any other field that is not a file or an image.
PATTERN_CHARS = 2_000
HITS = 1_000
PAGE = 1_000_000
GROUPS, REPLICAS = 1024, 64

# What one gateway takes on at once.
REQUESTS_IN_FLIGHT = 512
BYTES_IN_FLIGHT = 4 * BODY_BYTES
