"""Simulators of the changes that CVAT and Label Studio make between import and export.

They follow the tools' sources: CVAT's dataset_manager (formats/cvat.py, annotation.py,
bindings.py), and Label Studio's VideoRegion.js, VideoCanvas.tsx and JSON-MIN converter.
"""

import json
from xml.etree import ElementTree

import numpy as np

CORNERS = ("xtl", "ytl", "xbr", "ybr")


def create_cvat_xml(tracks, meta="<task><source>a.mp4</source></task>", dumped=False):
    """Return XML for tracks of (label, [(frame, box, keyframe, outside), ...], *attributes)."""
    lines = ["<annotations><version>1.1</version><meta>", meta, "<dumped>2024</dumped>" * dumped]
    lines.append("</meta>")
    for index, (label, boxes, *attributes) in enumerate(tracks):
        lines.append(f'<track id="{index}" label="{label}" {" ".join(attributes)}>')
        for frame, box, keyframe, outside in boxes:
            corners = " ".join(f'{k}="{v:.2f}"' for k, v in zip(CORNERS, box, strict=True))
            lines.append(
                f'<box frame="{frame}" keyframe="{keyframe}" outside="{outside}" {corners}/>'
            )
        lines.append("</track>")
    return "\n".join([*lines, "</annotations>"])


class CvatSimulator:
    """A task after an upload. It keeps only keyframes, and not who created them."""

    def __init__(self, xml, labels, frame_count, job_size=None):
        self.frame_count, self.tracks, self.attributes = frame_count, [], {}
        size = job_size or frame_count
        self.jobs = [
            (first, min(first + size, frame_count) - 1) for first in range(0, frame_count, size)
        ]
        label_specs = {label["name"]: label for label in json.loads(labels)}
        for track in ElementTree.fromstring(xml).iter("track"):
            names = [spec["name"] for spec in label_specs[track.get("label")]["attributes"]]
            # `_import_track` overwrites the immutable attributes at every keyframe, even with none.
            last_keyframe = track.findall("box[@keyframe='1']")[-1]
            values = {a.get("name"): a.text for a in last_keyframe.iter("attribute")}
            self.attributes |= {name: values.get(name, "") for name in names}
            keyframes = {
                int(box.get("frame")): (
                    [float(box.get(c)) for c in CORNERS],
                    box.get("outside") == "1",
                )
                for box in track
                if box.get("keyframe") == "1"
            }
            assert all(0 <= frame < frame_count for frame in keyframes), "Unknown frame"
            while keyframes[min(keyframes)][1]:
                del keyframes[min(keyframes)]
            boundaries = [f for job in self.jobs for f in job if 0 < f < frame_count - 1]
            keyframes |= {
                f: (box, False) for f in boundaries if (box := self._interpolate_box(keyframes, f))
            }
            self.tracks.append((track.get("label"), keyframes))

    def get_keyframes(self, label):
        return [sorted(keyframes) for name, keyframes in self.tracks if name == label]

    def get_box(self, track, frame):
        return self._interpolate_box(self.tracks[track][1], frame)

    def move(self, track, frame, dx):
        x1, y1, x2, y2 = self.get_box(track, frame)
        self.tracks[track][1][frame] = ([x1 + dx, y1, x2 + dx, y2], False)

    def draw(self, label, frame, box):
        self.tracks.append((label, {frame: (box, False)}))

    def split(self):
        """Split each track into a fragment per job, as when jobs do not overlap."""
        complete_tracks, self.tracks = self.tracks, []
        for first, last in self.jobs:
            for label, keyframes in complete_tracks:
                fragment = {f: keyframe for f, keyframe in keyframes.items() if first <= f <= last}
                if fragment and not fragment[max(fragment)][1] and last + 1 < self.frame_count:
                    fragment[last + 1] = (fragment[max(fragment)][0], True)
                self.tracks += [(label, fragment)] * any(
                    not outside for _, outside in fragment.values()
                )

    def export(self, source=None):
        """Return a task's export if `source` names its file, and else a job's."""
        tracks = []
        for label, keyframes in reversed(self.tracks):  # ids are not kept
            boxes = [
                (f, *(keyframes[f][0], 1, int(keyframes[f][1])))
                if f in keyframes
                else (f, self._interpolate_box(keyframes, f), 0, 0)
                for f in range(self.frame_count)
                if f in keyframes or self._interpolate_box(keyframes, f)
            ]
            tracks.append((label, boxes, 'source="file"'))
        jobs = "".join(
            f"<segment><start>{a}</start><stop>{b}</stop></segment>" for a, b in self.jobs
        )
        meta = f"<start_frame>0</start_frame><segments>{jobs}</segments>"
        meta = f"<task>{meta}<source>{source}</source></task>" if source else f"<job>{meta}</job>"
        root = ElementTree.fromstring(create_cvat_xml(tracks, meta, dumped=True))
        for box in root.iterfind("track[@label='picked frame']/box"):
            for name, value in self.attributes.items():
                ElementTree.SubElement(box, "attribute", name=name).text = value
        return ElementTree.tostring(root)

    @staticmethod
    def _interpolate_box(keyframes, frame):
        before = max((f for f in keyframes if f <= frame), default=None)
        if before is None or keyframes[before][1]:
            return None
        after = min((f for f in keyframes if f > frame), default=before)
        fraction = (frame - before) / (after - before) if after != before else 0
        return (
            np.array(keyframes[before][0]) * (1 - fraction)
            + np.array(keyframes[after][0]) * fraction
        ).tolist()


class LabelStudioSimulator:
    """A task opened with its prediction copied into a new annotation."""

    def __init__(self, task, config):
        view = ElementTree.fromstring(config)
        rate = view.find("Video").get("frameRate", "24")
        self.rate = float(task["data"][rate[1:]] if rate.startswith("$") else rate)
        self.task = task
        self.results = json.loads(json.dumps(task["predictions"][0]["result"]))
        labels = {label.get("value") for label in view.iter("Label")}
        for result in self.results:
            assert view.find(f"VideoRectangle[@name='{result['from_name']}']") is not None
            assert set(result["value"]["labels"]) <= labels

    def get_keyframes(self, label):
        regions = [result["value"] for result in self.results]
        return [[k["frame"] for k in r["sequence"]] for r in regions if r["labels"] == [label]]

    def move(self, region, frame, dx):
        """Move a box by `dx` percent. The new keyframe starts as a copy of its neighbor."""
        sequence = self.results[region]["value"]["sequence"]
        neighbor = (
            [keyframe for keyframe in sequence if keyframe["frame"] <= frame] or sequence[:1]
        )[-1]
        moved = neighbor | {"frame": frame, "x": neighbor["x"] + dx}
        sequence[:] = [keyframe for keyframe in sequence if keyframe["frame"] != frame] + [moved]
        sequence.sort(key=lambda k: k["frame"])

    def export(self, minimal=False):
        for result in self.results:
            for keyframe in result["value"]["sequence"]:
                keyframe["time"] = keyframe["frame"] / self.rate
        if minimal:
            return self.task["data"] | {"id": 1, "box": [r["value"] for r in self.results]}
        return self.task | {"id": 1, "annotations": [{"result": self.results}]}


def get_browser_frame(video, frame, rate, start_seconds=0):
    """Return the pixels that Label Studio shows as `frame`, if frame 0 is at `start_seconds`."""
    seconds = round((frame - 1) / rate / 0.002) * 0.002 + 0.002
    return video.frames([max(int((video.times + start_seconds <= seconds).sum()) - 1, 0)])[0]
