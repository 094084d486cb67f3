import pandas as pd
import pytest

from vidinterp.data.manifest import read_manifest, relocate_videos
from vidinterp.data.splits import select_split_videos
from vidinterp.errors import InputError


def read_content(directory, text, name="list.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return read_idempotently(directory / name)


def read_idempotently(source):
    videos = read_manifest(source)
    pd.testing.assert_frame_equal(read_manifest(videos), videos)
    return videos


def create_files(root, *paths):
    for path in paths:
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).touch()
    return root


def get_rows(videos, *columns):
    return [tuple(row) for row in videos[list(columns)].astype(object).fillna("").to_numpy()]


@pytest.mark.slow
@pytest.mark.parametrize(
    "text",
    [
        "path,label\nyoga/é 1.mp4,NA\nart/-b.AVI,air drumming\n",
        "My videos\n\nFile Name;Class\nyoga\\é 1.mp4;NA\n;\nart\\-b.AVI;air drumming\n",
        "label\tvideo\nNA\tyoga/é 1.mp4\nair drumming\tart/-b.AVI\n",
        "yoga/é 1.mp4 NA\nart/-b.AVI air drumming\n",
        "video_name,tag\nyoga/é 1.mp4,NA\nart/-b.AVI,air drumming\n",
        "clip_name,clip_path,label\né 1,yoga/é 1.mp4,NA\n-b,art/-b.AVI,air drumming\n",
        "recording,class\nyoga/é 1.mp4,NA\nart/-b.AVI,air drumming\n",
        "path label\nyoga/é 1.mp4 NA\nart/-b.AVI air drumming\n",
        '"yoga/é 1.mp4","NA"\n\nart\\-b.AVI,air drumming,\n',
        "path,label\nyoga/é 1.mp4,NA\nart/-b.AVI,air drumming\n./yoga/é 1.mp4,NA\n",
    ],
)
def test_read_manifest_parses_tables_and_lists(tmp_path, text):
    assert get_rows(read_content(tmp_path, text), "video", "path", "label") == [
        ("yoga/é 1.mp4", f"{tmp_path}/yoga/é 1.mp4", "NA"),
        ("art/-b.AVI", f"{tmp_path}/art/-b.AVI", "air drumming"),
    ]


def test_read_manifest_keeps_ids_splits_and_other_columns(tmp_path):
    videos = read_content(
        tmp_path, "Subject,video,path,split\n007,00123,../a.mp4,Train\n8,NA,/b.mp4,\n"
    )
    assert list(videos) == ["video", "path", "label", "split", "Subject"]
    assert get_rows(videos, *videos) == [
        ("00123", f"{tmp_path.parent}/a.mp4", "", "train", "007"),
        ("NA", "/b.mp4", "", "", "8"),
    ]


@pytest.mark.parametrize("spelling", ["/part1/a.mp4", "a.mp4"])
def test_read_manifest_finds_files_in_kaggle_layouts(tmp_path, spelling):
    create_files(tmp_path, "part1/a.mp4")
    videos = read_content(tmp_path, f"video_name,tag\n{spelling},polo\n", "part1.csv")
    assert videos["path"].tolist() == [f"{tmp_path}/part1/a.mp4"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("header", "times"),
    [
        ("start,stop", "0.1,0.3"),
        ("Start Time,Stop Time", "0.1,0.3"),
        ("start,duration", "0.1,0.2"),
        ("offset,duration (s)", "0.1,0.2"),
        ("onset,offset", "0.1,0.3"),
        ("from,to", "0:00.1,0:00.3"),
        ("begin_ms,end_ms", "100,300"),
        ("start,end,duration", "0.1,0.3,60"),
        ("start_timestamp,stop_timestamp,start_frame,stop_frame", "00:00:00.10,00:00:00.30,6,18"),
    ],
)
def test_read_manifest_reads_segment_headers(tmp_path, header, times):
    videos = read_content(tmp_path, f"path,{header}\na.mp4,{times}\n")
    assert get_rows(videos, "video", "start", "end") == [("a.mp4@0.1-0.3", 0.1, 0.3)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "expected_id"),
    [
        ("path,duration\na.mp4,12\n", "a.mp4"),
        ("path,source_start_frame\na.mp4,12\n", "a.mp4"),
        ("path,segment,timestamp\na.mp4,3,2021-05-04\n", "a.mp4"),
        ("path,start_ms,duration_s\na.mp4,1000,4\n", "a.mp4@1-5"),
        ("path,Time in seconds\na.mp4,12\n", "a.mp4"),
        ("path,from,to\na.mp4,kitchen,hall\n", "a.mp4"),
        ("path,start_date,beginner\na.mp4,2020,1\n", "a.mp4"),
        ("path,time_start,time_end\nx_000007_000017.mp4,7,17\n", "x_000007_000017.mp4"),
        ("path,start,fps,notes\na.mp4,2,30,dark\n", "a.mp4@2-end"),
        ("path,start,end,cut\na.mp4,2,,5\n", "a.mp4@2-end"),
    ],
)
def test_read_manifest_does_not_take_metadata_for_segment_times(tmp_path, text, expected_id):
    assert read_content(tmp_path, text)["video"].tolist() == [expected_id]


@pytest.mark.slow
@pytest.mark.parametrize(
    "date",
    ["2021-05-04 10:32:07", "2021-05-04T10:32:07Z", "5/4/21 10:32", "04.05.2021", "4 May 2021"],
)
@pytest.mark.parametrize("header", ["start_time,end_time", "start,end"])
def test_read_manifest_keeps_date_columns_as_metadata(tmp_path, header, date):
    videos = read_content(tmp_path, f"path,duration,{header}\na.mp4,12,{date},{date}\nb.mp4,9,,\n")
    assert {"start", "end"}.isdisjoint(videos)
    assert get_rows(videos, "video", *videos.columns[3:]) == [
        ("a.mp4", "12", date, date),
        ("b.mp4", "9", "", ""),
    ]


def test_read_manifest_reads_segments_beside_datetime_column():
    table = pd.DataFrame({"path": ["a.mp4"], "start_time": pd.Timestamp("2021-05-04 10:32")})
    assert read_idempotently(table)["video"].tolist() == ["a.mp4"]
    assert read_idempotently(table.assign(onset=1, offset=3))["video"].tolist() == ["a.mp4@1-3"]


@pytest.mark.parametrize("header", ["target", "Gloss", "ground_truth", "label,target"])
def test_read_manifest_reads_label_headers(tmp_path, header):
    cells = "book" + ",7" * header.count(",")
    assert read_content(tmp_path, f"path,{header}\na.mp4,{cells}\n")["label"].tolist() == ["book"]


def test_read_manifest_accepts_stored_manifest_with_unused_start_column():
    stored = pd.DataFrame({"video": ["a"], "path": "/a.mp4", "label": "x", "start_frame": 7})
    assert read_idempotently(stored)["video"].tolist() == ["a"]


def test_directory_listing_skips_system_directories(tmp_path):
    system = [
        "polo/@eaDir/a.mp4/1.mp4",
        "#recycle/b.mp4",
        "$RECYCLE.BIN/c.mp4",
        "lost+found/d.avi",
    ]
    create_files(tmp_path, "polo/a.mp4", "@alice/b.mp4", "#dance/c.mp4", *system)
    assert read_idempotently(tmp_path)["label"].tolist() == ["#dance", "@alice", "polo"]


def test_read_manifest_resolves_dataframe_paths_from_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", "/home/me")
    table = pd.DataFrame({"path": ["a.mp4", tmp_path / "b.mp4", "~/c.mp4"], "label": [3, None, 0]})
    assert get_rows(read_idempotently(table), "path", "label") == [
        (f"{tmp_path}/a.mp4", "3"),
        (f"{tmp_path}/b.mp4", ""),
        ("/home/me/c.mp4", "0"),
    ]


def test_read_manifest_appends_segment_times_to_ids(tmp_path):
    text = "path;Start (s);End (s)\na.mp4;0;1,5\na.mp4;1:02,5;1:00:00\na.mp4;3;\nb.mp4;;\n"
    assert get_rows(read_content(tmp_path, text), "video", "start", "end") == [
        ("a.mp4@0-1.5", 0, 1.5),
        ("a.mp4@62.5-3600", 62.5, 3600),
        ("a.mp4@3-end", 3, ""),
        ("b.mp4", "", ""),
    ]
    named = read_content(
        tmp_path, "video,path,start_time,end_time\ncam,a.mp4,0,1\ncam,a.mp4,1,2\nfall,a.mp4,2,3\n"
    )
    assert named["video"].tolist() == ["cam@0-1", "cam@1-2", "fall"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("path,label\n", "lists no videos"),
        ("path,label\na.mp4,x\n,y\n", "row 3: the path is empty"),
        ("path,label\na.mp4,x\nb.mp4,x\n./a.mp4,y\n", "row 4: './a.mp4' is listed above"),
        ("path,split\na.mp4,train\na.mp4,test\n", "row 3: 'a.mp4' is listed above"),
        ("video,path\nv,a.mp4\nv,b.mp4\n", "row 3: 'v' is listed above"),
        ("path,start,end\na.mp4,5,5\n", "row 2: end is 5.0, which is not after"),
        ("path;start;end\na.mp4;950;1.250\n", "row 2: end is '1.250', which may have"),
        ("path,start,last_frame\na.mp4,5,2\n", "'last_frame' could be one"),
        ("path,start,Ende\na.mp4,5,0:07\n", "'Ende' could be one"),
        ("path,start,offset\na.mp4,5,2\n", "'offset' could be one"),
        ("path,start_frame,end_frame\na.mp4,5,20\n", "'start_frame' may be the start"),
        ("path,t0,t1\na.mp4,1,5\na.mp4,7,9\n", "'t0' may be the start"),
        ("path,In,Out\na.mp4,0:01,0:05\n", "'In' may be the start"),
        ('path,segment\na.mp4,"[1.5, 5]"\n', "'segment' may be the start"),
        ("path,time\na.mp4,0:01-0:05\n", "'time' may be the start"),
        ("path,start_ms,duration\na.mp4,1000,4000\n", "'duration' may be in seconds"),
        ("path,start,duration\na.mp4,5,0\n", "row 2: end is 5.0"),
        ("path,fold1,fold2\na.mp4,train,test\nb.mp4,test,train\n", "'fold1' and 'fold2'"),
        ("path,start\na.mp4,-1\n", "row 2: start is -1.0"),
        ("path,start_time\na.mp4,1900-01-01 00:00:05\n", "row 2: start_time is '1900"),
        ("path,start_time\na.mp4,2021-05-04\nb.mp4,3\n", "row 2: start_time is '2021"),
        ("path,start_time\na.mp4,2021-05-04 10:00\na.mp4,2021-05-04 10:01\n", "several dates"),
        ("path,start\na.mp4,soon\n", "row 2: start is 'soon'"),
        ("path,end\na.mp4,3\nTotal,3\n", "row 3: 'Total' is no video"),
        ("clip,fold\na.mp4,train\n", "row 1: 'clip,fold' is no video.*header"),
        ("a.mp4,yoga,train\n", "row 1: 'yoga,train' is more than a label"),
        ("a.mp4 10 20 3\n", "row 1: '10 20 3' is more than a label"),
        pytest.param("a" + " " * 5000 + "b", "row 1: over 4,096 characters", id="long"),
        pytest.param("path" + "," * 3000, "over 2,000 columns", id="wide"),
        ("label,youtube_id\nyoga,0wR5jVB\n", "no column 'path'"),
    ],
)
def test_read_manifest_reports_invalid_content(tmp_path, text, message):
    with pytest.raises(InputError, match=f"list.csv.*{message}"):
        read_content(tmp_path, text)


def test_directory_listing_includes_image_sequences_and_skips_other_files(tmp_path):
    other_files = [
        "run/._a.mp4",
        "run/a.jpg",
        "run/b.jpg",
        ".cache/c.mp4",
        "notes.txt",
        "art/logo.png",
    ]
    create_files(
        tmp_path, "run/a.MP4", "sit/c/1.png", "sit/c/2.png", "sit/day 2/b.webm", *other_files
    )
    (tmp_path / "run" / "loop").symlink_to(tmp_path)
    assert get_rows(read_idempotently(tmp_path), "video", "label") == [
        ("run/a.MP4", "run"),
        ("sit/c", "sit"),
        ("sit/day 2/b.webm", "sit"),
    ]


@pytest.mark.parametrize("layout", ["{0}/{1}", "{1}/{0}", "videos/{0}/{1}"])
def test_directory_listing_finds_split_at_any_level(tmp_path, layout):
    pairs = [("Train", "run"), ("Train", "sit"), ("val", "run")]
    create_files(tmp_path, *(layout.format(*pair) + "/a.mp4" for pair in pairs))
    actual = sorted(get_rows(read_idempotently(tmp_path), "split", "label"))
    assert actual == [("train", "run"), ("train", "sit"), ("val", "run")]


def test_read_manifest_accepts_flat_directory_or_single_video(tmp_path):
    create_files(tmp_path, "b.mp4", "a.mp4", "frames/1.jpg", "frames/2.jpg")
    assert get_rows(read_idempotently(tmp_path), "video", "label") == [
        ("a.mp4", ""),
        ("b.mp4", ""),
        ("frames", ""),
    ]
    for name in ("a.mp4", "frames"):
        assert get_rows(read_idempotently(tmp_path / name), "video", "path") == [
            (name, f"{tmp_path}/{name}")
        ]


def test_read_manifest_raises_when_no_video_exists(tmp_path):
    with pytest.raises(InputError, match="holds no videos"):
        read_manifest(tmp_path)
    with pytest.raises(InputError, match=r"Cannot read .*a\.mp4"):
        read_manifest(tmp_path / "a.mp4")


def test_read_manifest_parses_list_of_frame_directories(tmp_path):
    create_files(tmp_path, "clip 1/1.jpg", "b/1.jpg", "c/1.jpg")
    videos = read_content(tmp_path, "clip 1\nb 300 5\nc air drumming\ngone 7\n")
    assert get_rows(videos, "video", "label") == [
        ("clip 1", ""),
        ("b", "5"),
        ("c", "air drumming"),
        ("gone", "7"),
    ]


@pytest.mark.slow
def test_read_manifest_parses_official_lists(data):
    train = read_idempotently(data / "index/ucf101/trainlist01.txt")
    test = read_idempotently(data / "index/ucf101/testlist01.txt")
    assert (len(train), len(test)) == (9537, 3783)
    assert get_rows(train, "video", "label")[-1] == ("YoYo/v_YoYo_g25_c05.avi", "101")
    assert test["label"].nunique() == 101
    with pytest.raises(InputError, match="mean train and test"):
        read_manifest(data / "index/jhmdb/golf_test_split1.txt")


def test_select_split_videos_selects_requested_or_default_split():
    videos = read_manifest(pd.DataFrame({"path": ["a", "b"], "split": ["train", "val"]}))
    assert select_split_videos(videos, None, "train")["video"].tolist() == ["a"]
    assert select_split_videos(videos, "VAL", "train")["video"].tolist() == ["b"]
    assert len(select_split_videos(videos, "all", "train")) == 2
    assert len(select_split_videos(videos.drop(columns="split"), None, "test")) == 2
    with pytest.raises(InputError, match=r"split 'test'.*train, val, all"):
        select_split_videos(videos, None, "test")
    with pytest.raises(InputError, match="Add a split column"):
        select_split_videos(videos.drop(columns="split"), "test", "all")


def test_relocate_videos_matches_only_unique_path_suffixes(tmp_path):
    old_paths = ["/old/run/1.mp4", "/old/sit/1.mp4", "/old/eat/1.mp4", "/old/eat/2.mp4"]
    recorded = read_manifest(pd.DataFrame({"path": old_paths, "start": 0, "end": 1}))
    create_files(tmp_path, "run/1.mp4", "sit/1.mp4", "other/2.mp4")
    assert relocate_videos(recorded, tmp_path)["path"].tolist() == [
        f"{tmp_path}/run/1.mp4",
        f"{tmp_path}/sit/1.mp4",
        "/old/eat/1.mp4",
        f"{tmp_path}/other/2.mp4",
    ]
    renamed = pd.DataFrame({"video": recorded["video"][:1], "path": "/new/x.mp4"})
    assert relocate_videos(recorded, renamed)["path"].tolist() == ["/new/x.mp4", *old_paths[1:]]
    with pytest.raises(InputError, match="none of the run's videos"):
        relocate_videos(recorded, pd.DataFrame({"path": ["/new/x.mp4"]}))
