import asyncio
import io
import struct
import zlib
from contextlib import aclosing

import pytest
from PIL import ExifTags, Image, ImageOps

from modules.contracts.errors import ErrorCode, GramaryeError
from modules.conversation import picture_reader
from modules.conversation.pdf_pictures import read_pages
from modules.conversation.picture_reader import PictureFileReader
from modules.conversation.pictures import KEPT_PIXELS, MAX_PICTURE_BYTES, count_pages, decode_picture
from modules.isolation.sandbox import SandboxLimits
from modules.store.files import UnusableFileError

RED, BLUE = (200, 30, 30), (30, 30, 200)
PREVIEW = {ExifTags.Base.NewSubfileType: 1}


def saved(image, kind="PNG", **options):
    output = io.BytesIO()
    image.save(output, kind, **options)
    return output.getvalue()


def flag(size=(64, 32)):
    """Blue, with a red top left quarter."""
    image = Image.new("RGB", size, BLUE)
    image.paste(RED, (0, 0, size[0] // 2, size[1] // 2))
    return image


def opened(picture):
    image = Image.open(io.BytesIO(picture.data))
    assert (image.mode, image.size) == ("RGB", (picture.width, picture.height))
    assert image.format in ("PNG", "JPEG")
    return image


def assert_is_flag(picture):
    image = opened(picture)
    assert image.width == pytest.approx(2 * image.height, rel=0.01)
    for x, y, colour in [(1, 1, RED), (3, 1, BLUE), (1, 3, BLUE), (3, 3, BLUE)]:
        assert image.getpixel((image.width * x // 4, image.height * y // 4)) == pytest.approx(colour, abs=16)


@pytest.mark.parametrize(
    ("kind", "mode"),
    [
        *((kind, "RGB") for kind in ("PNG", "JPEG", "WEBP", "AVIF", "GIF", "BMP", "TIFF")),
        *(("PNG", "P"), ("PNG", "RGBA"), ("JPEG", "CMYK"), ("TIFF", "CMYK"), ("TIFF", "LAB")),
    ],
)
def test_every_format_and_colour_space_gives_the_same_colours(kind, mode):
    data = saved(flag().quantize() if mode == "P" else flag().convert(mode), kind)
    assert_is_flag(decode_picture(data))
    assert decode_picture(data) == decode_picture(data)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_a_photo_is_turned_upright(kind, orientation):
    stored = flag()
    stored.getexif()[ExifTags.Base.Orientation] = {6: 8, 8: 6}.get(orientation, orientation)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    assert_is_flag(decode_picture(saved(ImageOps.exif_transpose(stored), kind, exif=exif)))


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_metadata_is_dropped(kind):
    exif = Image.Exif()
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSMapDatum] = "secret"
    data = saved(flag(), kind, exif=exif, comment=b"secret", xmp=b"secret", icc_profile=b"secret") + b"secret"
    assert decode_picture(data) == decode_picture(saved(flag(), kind))


def test_a_phone_jpeg_with_a_gain_map_is_one_picture():
    assert_is_flag(decode_picture(saved(flag(), "MPO", save_all=True, append_images=[Image.new("RGB", (8, 8))])))


@pytest.mark.parametrize("inks", [[0], [255], [0, 255]])
@pytest.mark.parametrize(("kind", "mode"), [("PNG", "RGBA"), ("PNG", "LA"), ("GIF", "RGBA")])
def test_ink_on_a_transparent_ground_stays_readable(inks, kind, mode):
    layer = Image.new("RGBA", (32, 32), (inks[0],) * 3 + (0,))
    for row, ink in enumerate(inks):
        layer.paste((ink, ink, ink, 255), (0, row, 32, row + 1))
    grey = opened(decode_picture(saved(layer.convert(mode), kind))).convert("L")
    assert [grey.getpixel((5, row)) for row in range(len(inks))] == inks
    assert all(abs(grey.getpixel((5, 20)) - ink) >= 127 for ink in inks)


@pytest.mark.parametrize(
    ("kind", "mode", "black", "white"),
    [
        *(("PNG", "I;16", 0, white) for white in (65535, 16383, 4095, 1023)),
        *(("TIFF", "I;16B", 0, 65535), ("TIFF", "I;16", 65535, 0), ("TIFF", "I", 0, 10**6)),
        *(("TIFF", "I", -32768, 32767), ("TIFF", "F", 0, 1), ("TIFF", "F", 0, 1.1)),
    ],
)
def test_wide_samples_keep_their_greys(kind, mode, black, white):
    image = Image.new(mode, (3, 1))
    for x, level in enumerate([black, (black + white) / 2 if mode == "F" else (black + white) // 2, white]):
        image.putpixel((x, 0), level)
    tags = {ExifTags.Base.PhotometricInterpretation: 0} if white < black else {}
    grey = opened(decode_picture(saved(image, kind, tiffinfo=tags))).convert("L")
    assert list(grey.tobytes()) == pytest.approx([0, 127, 255], abs=1)


def test_a_fax_gets_square_pixels():
    assert_is_flag(decode_picture(saved(flag((204, 49)), "TIFF", dpi=(204, 98))))


def test_a_large_picture_is_scaled_down_by_its_area():
    picture = decode_picture(saved(flag((6000, 3000)), "JPEG"))
    assert 0.99 * KEPT_PIXELS < picture.width * picture.height <= KEPT_PIXELS
    assert_is_flag(picture)
    assert decode_picture(saved(flag((300, 6000)))).height == 6000


def several(kind):
    return saved(Image.new("RGB", (64, 32), "white"), kind, save_all=True, append_images=[flag()])


def png_header(width, height):
    """A PNG that ends where its pixels would begin."""
    header = b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + struct.pack(">I", zlib.crc32(header)) + b"\0\0\0\x10IDAT"


def tiff_in_wide_planes():
    data = saved(flag(), "TIFF", tiffinfo={ExifTags.Base.PlanarConfiguration: 2})
    return data.replace(struct.pack("<3H", 8, 8, 8), struct.pack("<3H", 16, 16, 16))


def jpeg_claiming(width, height):
    return saved(flag(), "JPEG").replace(struct.pack(">BHH", 8, 32, 64), struct.pack(">BHH", 8, height, width))


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "it is empty"),
        (b"hello", "not a picture in one of the formats PNG, JPEG, WebP"),
        (b"\0\0\0\x18ftypheic\0\0\0\0mif1heic", "format HEIC"),
        (b'<?xml version="1.0"?>\n<svg/>', "format SVG"),
        (b"\xff\x0a\0\0", "format JPEG XL"),
        *((several(kind), f"animated {kind}") for kind in ("GIF", "PNG", "WebP", "AVIF")),
        (several("TIFF"), "TIFF of 2 pages"),
        (saved(flag(), "TIFF", tiffinfo=PREVIEW), "RAW photo"),
        (tiff_in_wide_planes(), "16 bits in separate planes"),
        (saved(Image.new("F", (2, 2), float("nan")), "TIFF"), "not numbers"),
        *((saved(flag(), kind)[:-40], f"incomplete {kind}") for kind in ("PNG", "JPEG", "WebP", "AVIF", "GIF", "TIFF")),
        (png_header(9000, 9000), "limit of 80 megapixels"),
        (png_header(60_000, 60_000), "limit of 80 megapixels"),
        (jpeg_claiming(20_000, 20_000), "limit of 250 megapixels"),
        (png_header(1, 5000), "200 times as long"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_name(data, cause):
    with pytest.raises(UnusableFileError, match=cause):
        decode_picture(data)


def test_the_largest_photo_of_a_phone_passes_the_header_check():
    assert count_pages(jpeg_claiming(16_320, 12_240)) == 1


def test_a_page_of_a_tiff_can_be_chosen():
    assert count_pages(several("TIFF")) == 2
    assert_is_flag(decode_picture(several("TIFF"), 2))


def test_a_scanners_preview_is_no_page():
    page = flag()
    page.encoderinfo = {"tiffinfo": {}}
    data = saved(Image.new("RGB", (8, 8)), "TIFF", tiffinfo=PREVIEW, save_all=True, append_images=[page])
    assert count_pages(data) == 1
    assert_is_flag(decode_picture(data))


def test_the_pages_of_a_pdf_are_drawn_unless_they_are_blank():
    pictures = read_pages(several("PDF"), [1, 2], "scan.pdf")
    assert list(pictures) == [2]
    assert_is_flag(pictures[2])
    with pytest.raises(GramaryeError, match=r"scan\.pdf cannot be used: its pages cannot be drawn"):
        read_pages(b"%PDF-1.4 and no more", [1], "scan.pdf")


def test_the_reader_decodes_the_same_bytes_once_for_each_user():
    async def read():
        async with aclosing(PictureFileReader()) as reader:
            first = await reader.read(saved(flag()), "a.png", "ann")
            assert_is_flag(first)
            assert await reader.read(saved(flag()), "b.png", "ann") is first
            others = await reader.read(saved(flag()), "a.png", "bob")
            assert others == first
            assert others is not first
            assert_is_flag((await reader.read_pdf_pages(several("PDF"), [2], "scan.pdf", "ann"))[2])
            with pytest.raises(GramaryeError, match=r"^c\.gif cannot be used: it is an animated GIF"):
                await reader.read(several("GIF"), "c.gif", "ann")
            with pytest.raises(GramaryeError, match="64 MiB") as refusal:
                await reader.read(bytes(MAX_PICTURE_BYTES + 1), "d.png", "ann")
            assert refusal.value.code is ErrorCode.TOO_LARGE

    asyncio.run(read())


def test_a_slow_decoding_is_killed_and_the_next_goes_on(monkeypatch):
    monkeypatch.setattr(picture_reader, "_PICTURE_LIMITS", SandboxLimits(seconds=0.1))
    slow = saved(Image.new("1", (8900, 8900)), transparency=0, compress_level=1)

    async def read():
        async with aclosing(PictureFileReader()) as reader:
            with pytest.raises(GramaryeError, match=r"^a\.png cannot be used: decoding it took longer than the limit"):
                await reader.read(slow, "a.png", "ann")
            assert_is_flag(await reader.read(saved(flag()), "b.png", "ann"))

    asyncio.run(read())
