"""YOLO: a text file per image, with a line `class cx cy width height` in fractions of the frame."""

from pathlib import Path

import numpy as np
import pandas as pd
import yaml
from PIL import Image

from vidinterp.annotations.box_validation import OPTIONAL_SIZE_COLUMNS, SIZE_COLUMNS
from vidinterp.annotations.boxes import BOX_COLUMNS
from vidinterp.annotations.formats import images
from vidinterp.annotations.formats.table import AnnotationBatch, NotTracksError, read_number_rows
from vidinterp.annotations.video_resolver import VideoResolver
from vidinterp.data.columns import validate_rows
from vidinterp.data.split_names import find_split
from vidinterp.data.tables import write_table
from vidinterp.data.text_files import read_text, split_list_lines
from vidinterp.errors import InputError
from vidinterp.utils.log import logger

SUFFIXES = (".yaml", ".yml", ".names")  # of the class list: Ultralytics' or Darknet's


def read_yolo(path: Path, origin: str, resolver: VideoResolver) -> AnnotationBatch:
    """Read the label files of the dataset whose class list is at `path`."""
    root = path.parent
    try:
        classes = _read_classes(path, origin)
    except NotTracksError as error:  # Another YAML file may be unrelated, and is skipped.
        is_dataset = path.name == "data.yaml" and any(root.glob("**/labels/**/*.txt"))
        raise InputError(str(error)) if is_dataset else error from None
    files = sorted(file.relative_to(root) for file in root.rglob("[!.]*.txt"))
    names = {f.as_posix(): name for f in files if (name := _get_image_name(f))}
    if not names:
        raise NotTracksError(f"{origin} has no directory `labels` of YOLO text files beside it.")
    entries = [{"id": file, "file_name": name} for file, name in names.items()]
    if (index := images.read_index(root)) is not None:
        index = index.set_index(index["image"].map(lambda image: Path(image).stem))
        index = index[~index.index.duplicated()]
        keys = index[images.FRAME_KEY].to_dict("index")
        entries = [entry | keys.get(Path(entry["id"]).stem, {}) for entry in entries]
    frames = images.locate_images(entries, resolver, origin)
    if index is not None:
        known = index.reindex([Path(file).stem for file in names]).set_axis(frames.index)
        frames = frames.join(known[images.INDEX_COLUMNS]).assign(drawn=known["drawn"].ne(False))

    records = {}
    for file in names:
        for row, numbers in read_number_rows(root / file, f"{origin}, {file}", 5, 6).items():
            records[f"{row} of {file}"] = file, *numbers[:5]
    rows = pd.DataFrame(records.values(), list(records), ["image_id", "class", *"xywh"])
    rows["box_id"] = rows.groupby("image_id").cumcount() + 1
    rows["label"], boxes = rows["class"].map(classes), rows[[*"xywh"]].to_numpy(float, copy=True)
    problem = f"class {{}} is not among the {len(classes)} names, which count from 0."
    validate_rows(rows["label"].isna(), origin, problem, rows["class"].map("{:g}".format))
    problem = "the box is not in fractions of the frame, from 0 to 1."
    validate_rows(pd.Series((boxes > 1.5).any(axis=1), rows.index), origin, problem)
    boxes[:, :2] -= boxes[:, 2:] / 2
    if not resolver.has_manifest:
        frames[OPTIONAL_SIZE_COLUMNS] = [_read_image_size(root, file, origin) for file in names]
    rows = images.join_images(rows.assign(**images.convert_to_corners(boxes)), frames)
    sizes = rows[OPTIONAL_SIZE_COLUMNS].fillna(1).to_numpy()
    rows[BOX_COLUMNS] *= np.tile(sizes, 2)
    if resolver.has_manifest:
        rows[SIZE_COLUMNS] = sizes
    return AnnotationBatch(origin, rows, is_table=True, has_frame_size=True)


def write_yolo(dataset: images.ImageDataset, directory: Path) -> None:
    """Write the layout of Ultralytics, which rejects a box that extends past the frame."""
    frames, boxes, classes = dataset
    sizes = frames[["width", "height"]].to_numpy()[boxes["image_index"]]
    corners = (boxes[BOX_COLUMNS].to_numpy() / np.tile(sizes, 2)).clip(0, 1)
    values = np.hstack([(corners[:, :2] + corners[:, 2:]) / 2, corners[:, 2:] - corners[:, :2]])
    texts = [""] * len(frames)
    for index, label, box in zip(boxes["image_index"], boxes["class_index"], values, strict=True):
        texts[index] += f"{label} {' '.join(f'{value:.9f}' for value in box)}\n"
    for image, text in zip(frames["image"], texts, strict=True):
        path = directory / "labels" / Path(image).relative_to("images").with_suffix(".txt")
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    splits = {role: find_split(frames["split"], role) for role in ("train", "val", "test")}
    if splits["train"] and not splits["val"]:
        logger.info("There is no val split, so data.yaml validates on the training images.")
        splits["val"] = splits["train"]
    config = {role: f"images/{split}" for role, split in splits.items() if split}
    text = yaml.safe_dump(config | {"names": dict(enumerate(classes))}, sort_keys=False)
    (directory / "data.yaml").write_text(text)
    line_numbers = boxes.groupby("image_index").cumcount() + 1
    write_table(images.encode_index(frames, boxes, line_numbers), directory / images.INDEX_NAME)


def _read_classes(path: Path, origin: str) -> dict[int, str]:
    if path.suffix.lower() == ".names":
        return dict(enumerate(split_list_lines(read_text(path), origin).values()))
    try:
        # BaseLoader builds only strings, so a class named `no` is not converted to False.
        config = yaml.load(read_text(path), yaml.BaseLoader)
    except (InputError, yaml.YAMLError, RecursionError) as error:
        raise NotTracksError(f"{origin} is not valid YAML: {error}") from None
    names = config.get("names") if isinstance(config, dict) else None
    names = {str(i): name for i, name in enumerate(names)} if isinstance(names, list) else names
    if isinstance(names, dict) and all(i.isdecimal() and type(n) is str for i, n in names.items()):
        return {int(index): name for index, name in names.items()}
    raise NotTracksError(f"{origin} has no `names`, the list of YOLO classes.")


def _get_image_name(file: Path) -> str | None:
    """Return the path below labels/<split>/ or obj_<split>_data/, or None for another file."""
    *parents, name = file.parts
    for index, parent in enumerate(parents):
        if (parent == "labels" or parent.startswith("obj_")) and name != "classes.txt":
            is_split = any(
                find_split(parents[index + 1 :][:1], s) for s in ("train", "val", "test")
            )
            return "/".join(file.parts[index + 1 + is_split :])
    return None


def _read_image_size(root: Path, label_file: str, origin: str) -> tuple[int, int]:
    stem = root / f"/{label_file}".replace("/labels/", "/images/", 1)[1:]
    for suffix in (".jpg", ".jpeg", ".png", ".JPG", ".PNG"):
        if stem.with_suffix(suffix).is_file():
            with Image.open(stem.with_suffix(suffix)) as image:
                return image.size
    raise InputError(f"{origin}: {label_file} has no image to give its frame size. Pass videos.")
