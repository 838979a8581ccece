"""Pictures, checked and made fit for a vision model."""

import io

from PIL import Image, ImageOps

from viking_ray.formats.outcome import CUT_SHORT, Converted, Unreadable
from viking_ray.formats.pages import check_scanned

SIDE = 1600  # Pixels: enough to read a page of small print.
MEGAPIXELS = 180
Image.MAX_IMAGE_PIXELS = MEGAPIXELS * 1_000_000 // 2  # Pillow refuses at twice this, from the header alone.


def read(content: bytes) -> Converted:
    return Converted("", True, "scan" if _pages(_opened(content)) else "image")


def pictures(content: bytes, after: int, most: int | None) -> list[tuple[int, bytes]]:
    image, found = _opened(content), []
    for page in [page for page in _pages(image) or [0] if page > after][:most]:
        image.seek(max(page - 1, 0))
        found.append((page, jpeg(ImageOps.exif_transpose(image))))
    return found


def jpeg(image: Image.Image) -> bytes:
    if image.mode.startswith("I;16"):  # Converting would clip it to white.
        image = image.convert("I").point(lambda value: value / 256)
    image = image.convert("RGBA")
    image.thumbnail((SIDE, SIDE))
    paper, saved = Image.new("RGB", image.size, "white"), io.BytesIO()
    paper.paste(image, mask=image)
    paper.save(saved, "JPEG", quality=85)
    return saved.getvalue()


def _opened(content: bytes) -> Image.Image:
    try:
        return Image.open(io.BytesIO(content), formats=["PNG", "JPEG", "GIF", "WEBP", "TIFF", "BMP"])
    except Image.DecompressionBombError:
        raise Unreadable(f"is over the limit of {MEGAPIXELS} megapixels. Save a smaller copy") from None
    except OSError:
        raise Unreadable(CUT_SHORT) from None


def _pages(image: Image.Image) -> range:
    """Scanners and faxes put many pages in one TIFF. The frames of any other format are an animation."""
    count = getattr(image, "n_frames", 1) if image.format == "TIFF" else 1
    check_scanned(count)
    return range(1, count + 1) if count > 1 else range(0)
