"""Which language someone writes in, so that a model can be told."""

import re
from collections.abc import Iterable

from viking_ray.parsing.outline import prose_of

# With how many Latin letters one character is worth.
_SCRIPTS = {
    "Chinese": ("[\u3400-\u9fff]", 4),
    "Japanese": ("[\u3040-\u30ff]", 12),  # It has as many Chinese characters as kana.
    "Korean": ("[\uac00-\ud7af]", 3),
    "": (r"[^\W\d_\u3040-\u9fff\uac00-\ud7af]", 1),
}


def language_of(texts: Iterable[str]) -> str:
    """Empty where the script does not tell. Pasted code and stack traces have no say."""
    prose = "\n".join(prose_of(text[:4000]) for text in texts)
    return max(reversed(_SCRIPTS), key=lambda name: len(re.findall(_SCRIPTS[name][0], prose)) * _SCRIPTS[name][1])
