import numpy as np
import pandas as pd
import pytest
from PIL import Image

import vidinterp as vi
from tests.helpers.numbered_videos import write_numbered_video
from vidinterp.annotations.labels import detect_label_type
from vidinterp.annotations.mask_png import PALETTE, load_mask, save_mask
from vidinterp.annotations.masks import read_masks, write_masks

TWO_OBJECTS = np.zeros((6, 8), np.uint8)
TWO_OBJECTS[1:3, 1:4], TWO_OBJECTS[3:5, 5:7] = 1, 2
ONE_OBJECT = (TWO_OBJECTS > 0).astype(np.uint8)
WITH_VOID = np.where(np.arange(8) == 0, 255, TWO_OBJECTS).astype(np.uint8)
DAVIS = [0, 0, 0, 128, 0, 0, 0, 128, 0]


def create_indexed_image(indices, palette):
    image = Image.fromarray(indices.astype(np.uint8))
    image.putpalette(palette)
    return image


def create_color_image(indices, *colors):
    return Image.fromarray(np.array(colors, np.uint8)[indices])


PNG_VARIANTS = {
    "DAVIS 2017": (create_indexed_image(TWO_OBJECTS, DAVIS), TWO_OBJECTS),
    "with void": (create_indexed_image(WITH_VOID, PALETTE.tobytes()), TWO_OBJECTS),
    "only void": (create_indexed_image(ONE_OBJECT * 255, PALETTE.tobytes()), 0 * ONE_OBJECT),
    "YouTube-VOS": (
        create_indexed_image(TWO_OBJECTS, [0, 0, 0, 236, 95, 103, 249, 145, 87]),
        TWO_OBJECTS,
    ),
    "DAVIS 2016": (Image.fromarray(ONE_OBJECT * 255), ONE_OBJECT),
    "made a palette": (Image.fromarray(ONE_OBJECT * 255).convert("P"), ONE_OBJECT),
    "white first": (create_indexed_image(1 - ONE_OBJECT, [255, 255, 255, 0, 0, 0]), ONE_OBJECT),
    "optimised": (
        create_indexed_image(TWO_OBJECTS == 2, [0, 0, 0, 0, 128, 0]),
        TWO_OBJECTS * (TWO_OBJECTS == 2),
    ),
    "custom colors": (
        create_indexed_image(ONE_OBJECT, [0, 0, 0, 0, 128, 0, 255, 0, 0]),
        ONE_OBJECT,
    ),
    "1 bit": (Image.fromarray(TWO_OBJECTS > 0), ONE_OBJECT),
    "gray numbers": (Image.fromarray(WITH_VOID), TWO_OBJECTS),
    "16-bit numbers": (Image.fromarray(TWO_OBJECTS.astype(np.uint16)), TWO_OBJECTS),
    "16-bit white": (Image.fromarray(ONE_OBJECT.astype(np.uint16) * 65535), ONE_OBJECT),
    "RGB of DAVIS": (create_indexed_image(TWO_OBJECTS, DAVIS).convert("RGB"), TWO_OBJECTS),
    "opaque white": (Image.fromarray(ONE_OBJECT * 255).convert("RGBA"), ONE_OBJECT),
    "opaque black": (Image.new("RGBA", (8, 6), "black"), 0 * ONE_OBJECT),
    "one color": (create_color_image(ONE_OBJECT, (0, 0, 0), (250, 50, 83)), ONE_OBJECT),
    "black on clear": (
        create_color_image(ONE_OBJECT, (255, 255, 255, 0), (0, 0, 0, 255)),
        ONE_OBJECT,
    ),
    "translucent": (create_color_image(ONE_OBJECT, (9, 9, 9, 0), (255, 0, 0, 90)), ONE_OBJECT),
}


@pytest.mark.parametrize(("image", "expected"), PNG_VARIANTS.values(), ids=PNG_VARIANTS)
def test_load_mask_reads_png_variants(tmp_path, image, expected):
    image.save(tmp_path / "0.png")
    mask = load_mask(tmp_path / "0.png")
    assert mask.dtype == np.uint8
    np.testing.assert_array_equal(mask, expected)


@pytest.mark.parametrize(
    ("image", "image_format", "message"),
    [
        (Image.linear_gradient("L"), "PNG", "shades of gray"),
        (create_color_image(TWO_OBJECTS, 0, 127, 255), "PNG", "2 shades of gray"),
        (Image.fromarray(TWO_OBJECTS.astype(np.uint16) * 1000), "PNG", "above 255"),
        (
            create_color_image(TWO_OBJECTS, (0, 0, 0), (255, 0, 0), (0, 0, 255)),
            "PNG",
            "2 colors besides black",
        ),
        (
            create_color_image(ONE_OBJECT, (255, 255, 255), (255, 0, 0)),
            "PNG",
            "2 colors besides black",
        ),
        (Image.fromarray(ONE_OBJECT * 255), "JPEG", "Save it as a PNG"),
        (Image.new("1", (9000, 8000)), "PNG", "over the limit"),
        (
            Image.fromarray(TWO_OBJECTS.T.copy()),
            "PNG",
            "6×8, which is not the shape of its video, 16×12",
        ),
    ],
)
def test_load_mask_raises_on_invalid_png(tmp_path, image, image_format, message):
    image.save(tmp_path / "0.png", image_format)
    with pytest.raises(vi.InputError, match=message):
        load_mask(tmp_path / "0.png", (16, 12))


def test_save_mask_uses_davis_palette(tmp_path):
    save_mask(TWO_OBJECTS, tmp_path / "0.png")
    with Image.open(tmp_path / "0.png") as image:
        assert image.getpalette()[:15] == [*DAVIS, 128, 128, 0, 0, 0, 128]
        assert image.getpalette()[24:27] == [64, 0, 0]
    np.testing.assert_array_equal(load_mask(tmp_path / "0.png", (16, 12))[::2, ::2], TWO_OBJECTS)


def write_pngs(root, *names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(ONE_OBJECT).save(root / name, "PNG")
    return root


def list_frames(masks):
    return list(zip(masks["video"], masks["frame"], strict=True))


@pytest.mark.slow
@pytest.mark.parametrize("source", ["", "Annotations", "Annotations/ant"])
def test_read_masks_matches_png_to_image_number(tmp_path, source):
    write_pngs(tmp_path, *(f"JPEGImages/ant/{n:05d}.jpg" for n in range(20, 45, 5)))
    extra_files = ["00025 (1).png", "._00030.png", "preview.png", "00030.jpg", "../plot1.png"]
    write_pngs(tmp_path / "Annotations/ant", "00025.png", "00040.png", *extra_files)
    videos = vi.read_manifest(tmp_path / "JPEGImages")
    masks = read_masks(tmp_path / source, videos)
    assert list_frames(masks) == [("ant", 1), ("ant", 4)]
    pd.testing.assert_frame_equal(read_masks(masks, videos), masks)
    write_pngs(tmp_path, "Annotations/ant/00026.png")
    with pytest.raises(vi.InputError, match=r"00026\.png matches no image"):
        read_masks(tmp_path / source, videos)


@pytest.fixture(scope="module")
def manifest(tmp_path_factory):
    root = tmp_path_factory.mktemp("files")
    for name in ("train/a.mp4", "test/a.mp4", "train/b.mp4"):
        (root / name).parent.mkdir(exist_ok=True)
        write_numbered_video(root / name, 12)
    return vi.read_manifest(root)


def test_read_masks_prefers_later_directory(tmp_path, manifest):
    first = write_pngs(
        tmp_path / "1", "train/a/masks/3.png", "train/a/masks/10.png", "test/a/5.png", "c/0.png"
    )
    second = write_pngs(tmp_path / "2", "b.mp4/cam2_007_v1.PNG", "b.mp4/cam2_009_v1.PNG", "a/3.png")
    masks = read_masks([first, second], manifest[manifest["split"] == "train"])
    assert list_frames(masks) == [
        (f"train/{v}.mp4", t) for v, t in zip("aabb", (3, 10, 7, 9), strict=True)
    ]
    assert masks["mask"][0] == str(second / "a/3.png")


@pytest.mark.parametrize(
    ("names", "message"),
    [
        (["b/1.png", "b/12.png"], r"12\.png is past the end .* from 0"),
        (["b/0_1.png", "b/0_2.png", "b/1_1.png"], "several masks per frame"),
        (["b/0000_1.png", "b/0000_2.png"], "several masks per frame"),
        (["b/0_cat.png", "b/0_dog.png"], "several masks per frame"),
        (["a/0.png"], "could be"),
        (["old/train/b/0.png", "new/train/b/0.png"], "both hold masks"),
        (["test/b/0.png"], "in the same directories"),
        (["b/cat/0.png", "b/dog/0.png", "train/a/0.png"], "all its objects in each PNG"),
        (["b/0.png", "b/1.tif"], r"1\.tif: save masks as PNG"),
        (["z/0.png"], "is named after one of the videos"),
        (["b/0.jpg"], "no numbered PNG"),
    ],
)
def test_read_masks_raises_on_ambiguous_layout(tmp_path, manifest, names, message):
    with pytest.raises(vi.InputError, match=message):
        read_masks(write_pngs(tmp_path, *names), manifest)


@pytest.mark.parametrize("name", ["plain", "class/clip.mp4", "../up", "/root", 'a<b>:"c'])
def test_write_masks_stays_in_output_directory(tmp_path, manifest, name):
    videos = manifest.assign(video=[name, "x", "y"])
    write_masks(tmp_path / "out", videos[:1], lambda *_: [(4, TWO_OBJECTS)], {})
    assert [file.name for file in tmp_path.iterdir()] == ["out"]
    assert list_frames(read_masks(tmp_path / "out", videos)) == [(name, 4)]


def test_read_masks_reads_names_of_exported_images(tmp_path, manifest):
    write_pngs(tmp_path, *(f"JPEGImages/ant/{n:05d}.jpg" for n in range(0, 30, 5)))
    videos = pd.concat([manifest, vi.read_manifest(tmp_path / "JPEGImages")])
    picks = pd.DataFrame({"video": ["ant", "test/a.mp4", "train/a.mp4"], "frame": [5, 11, 0]})
    out = vi.export_picks(picks, videos, tmp_path / "picks", "images")
    write_pngs(out, *(f"{image.stem}.png" for image in out.glob("*.jpg")))
    assert detect_label_type(out).kind == "masks"
    assert sorted(list_frames(read_masks(out, videos))) == list_frames(picks)


def test_read_masks_assigns_file_frames_to_segments(tmp_path, manifest):
    fps = vi.Video(manifest["path"][2]).fps
    segments = pd.DataFrame(
        {"path": manifest["path"][2], "start": [0, 6 / fps], "end": [6 / fps, 9]}
    )
    masks = read_masks(write_pngs(tmp_path, "b/2.png", "b/7.png"), segments)
    assert list_frames(masks) == list(zip(vi.read_manifest(segments)["video"], [2, 1], strict=True))


def test_detect_label_type_distinguishes_masks_from_tracks(tmp_path):
    (write_pngs(tmp_path / "masks", "a/0.png") / "scores.csv").write_text("J\n1\n")
    (tmp_path / "masks/camera.xml").write_text("<lens/>")
    (tmp_path / "boxes").mkdir()
    (tmp_path / "boxes/drawn.csv").write_text("video,frame,x1,y1,x2,y2\n")
    Image.linear_gradient("L").save(tmp_path / "boxes/frame_1.png")
    (tmp_path / "listed.csv").write_text("Video;Frame;Mask\na;7;masks/a/0.png\n")
    names = ["masks", "listed.csv", "boxes", "boxes/drawn.csv", "absent"]
    kinds = [detect_label_type(tmp_path / name).kind for name in names]
    assert kinds == ["masks", "masks", "boxes", "boxes", "boxes"]
    assert read_masks(tmp_path / "listed.csv")["mask"][0] == str(tmp_path / "masks/a/0.png")


def test_read_masks_reads_windows_table(tmp_path):
    text = "Round 1\r\n\r\nFile\tFrame ID\tMask path\r\n" + "007\t7\tmasks\\a\\0.png\r\n" * 2
    (table := tmp_path / "listed.tsv").write_text(text, "utf-8-sig", newline="")
    assert detect_label_type(table).kind == "masks"
    assert read_masks(table).to_numpy().tolist() == [["007", 7, str(tmp_path / "masks/a/0.png")]]
    with pytest.raises(vi.InputError, match=r"row 1.*another mask above"):
        read_masks(pd.DataFrame({"Video": "a", "Frame": 0, "Mask": ["cat.png", "dog.png"]}))


def test_read_masks_matches_when_directory_only_starts_with_test(tmp_path, manifest):
    masks = read_masks(write_pngs(tmp_path / "test_of_new_tool", "b/2.png"), manifest)
    assert list_frames(masks) == [("train/b.mp4", 2)]
