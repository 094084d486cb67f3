import pandas as pd
import pytest

from vidinterp.data.class_lists import ClassList, read_class_list
from vidinterp.data.class_matching import match_labels
from vidinterp.data.manifest import read_manifest
from vidinterp.errors import InputError
from vidinterp.utils.files import get_resource_directory

CLASSES = ["yoga", "3 point shot", "crème, brûlée", "NA"]


def create_videos(*labels, directories=None):
    directories = directories or ["clips"] * len(labels)
    paths = [f"{directory}/{i}.mp4" for i, directory in enumerate(directories)]
    return read_manifest(pd.DataFrame({"path": paths, "label": labels}))


def read_list(directory, text):
    (directory / "classes.txt").write_text(text, encoding="utf-8")
    return read_class_list(directory / "classes.txt")


@pytest.mark.parametrize(
    "text",
    [
        "yoga\n3 point shot\ncrème, brûlée\nNA",
        '\ufeffyoga\r\n 3 point shot \r\n"crème, brûlée"\r\n\r\nNA\r\n',
        "Label\nyoga\n3 point shot\ncrème, brûlée\nNA\n",
        "sep=,\nyoga\n3 point shot\ncrème, brûlée\nNA\n",
        "Our classes\n\nname\nyoga\n3 point shot\ncrème, brûlée\nNA\n",
        "# our classes\nyoga\n3 point shot\ncrème, brûlée\nNA\n",
        "1 yoga\n2 3 point shot\n3 crème, brûlée\n4 NA\n",
        "yoga\t0\nNA\t3\n3 point shot\t1\ncrème, brûlée\t2\n",
        "Our classes\nID;Class Name\n3;NA\n0;yoga\n1;3 point shot\n2;crème, brûlée\n",
        'yoga,3 point shot,"crème, brûlée",NA\n',
        '["yoga", "3 point shot", "crème, brûlée", "NA"]',
        '{"NA": 3, "yoga": 0, "3 point shot": 1, "crème, brûlée": 2}',
        "yoga 0\nNA 3\n3 point shot 1\ncrème, brûlée 2\n",
        "Our list\nyoga 1\n3 point shot 2\ncrème, brûlée 3\nNA 4\n",
        "['yoga', '3 point shot', 'crème, brûlée', 'NA']",
        "# ours\nNAMES = (\n  'yoga',  # first\n  '3 point shot',\n  'crème, brûlée', 'NA',\n)\n",
        '["yoga", "3 point shot", "crème, brûlée", "NA",]',
        "{1: '3 point shot', 0: 'yoga', 2: 'crème, brûlée', 3: 'NA'}",
        "'yoga',\n'3 point shot',\n'crème, brûlée',\n'NA',\n",
        "path: ../data\nnames:\n  3: NA\n  0: yoga\n  1: 3 point shot\n  2: crème, brûlée\n",
        "nc: 4\nnames: [yoga, 3 point shot, 'crème, brûlée', NA]\n",
        "classes:\n- yoga\n- 3 point shot\n- crème, brûlée\n- NA\n",
        "Sports\n* yoga\n* 3 point shot\n* crème, brûlée\n* NA\n",
        "• yoga\n• 3 point shot\n• crème, brûlée\n• NA\n",
        "id;key;category\n0;yoga;a\n1;3 point shot;a\n2;crème, brûlée;b\n3;NA;b\n",
        "key;category\n3;NA\n0;yoga\n1;3 point shot\n2;crème, brûlée\n",
        "name;label\nNA;3\nyoga;0\n3 point shot;1\ncrème, brûlée;2\n",
        '{"id2label": {"3": "NA", "0": "yoga", "1": "3 point shot", "2": "crème, brûlée"}}',
    ],
)
def test_read_class_list_parses_every_format(tmp_path, text):
    assert read_list(tmp_path, text).names == CLASSES


@pytest.mark.parametrize(
    "names", [["kata 1", "kata 2", "kata 3"], ["route 66", "apollo 13"], ["key", "lock", "door"]]
)
def test_read_class_list_keeps_names_that_resemble_indices_or_headers(tmp_path, names):
    assert read_list(tmp_path, "\n".join(names)).names == names


def test_read_class_list_keeps_yaml_scalars_as_text(tmp_path):
    assert read_list(tmp_path, "names:\n  - no\n  - on\n  - 007\n").names == ["no", "on", "007"]


def test_read_class_list_accepts_class_named_like_header(tmp_path):
    assert read_list(tmp_path, "comedy\naction\ndrama\n").names == ["comedy", "action", "drama"]
    assert read_list(tmp_path, "name\naction\ncomedy\n").names == ["action", "comedy"]
    with pytest.raises(InputError, match="a class or a header"):
        read_list(tmp_path, "action\ncomedy\n")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("air drumming\nAirDrumming\n", "one class twice"),
        ("0 yoga\n2 archery\n", "no class with the number 1"),
        ("UCF101\n\nyoga\narchery\n", "row 1: 'UCF101' may be a title"),
        ("UCF101\n======\nyoga\narchery\n", "row 1: 'UCF101' may be a title"),
        ("Sports:\nyoga\narchery\n", "may be a title"),
        ("Our action classes\nyoga\narchery\n", "may be a title"),
        ("Sports\nname\nyoga\narchery\n", "may be a title"),
        ('["yoga", "archery"] ' * 2, "not valid JSON"),
        ("id,name\n", "names no classes"),
        ("yoga\tsport\narchery\tsport\n", "several columns"),
        ("[" * 50_000, "not valid JSON"),
        ("- ball\n  - golf\n  - polo\n", "row 2: '- golf'"),
        ("2 classes\n0 polo\n1 golf\n", "'2 classes' may be a title"),
        ("Sports: polo, golf\n", "may be a title"),
        ("Sports\npolo, golf, judo\n", "'Sports' may be a title"),
        ("- golf\nWater\n- rowing\n", "row 2: 'Water'"),
        ("['yoga', open('x')]", "Python literal"),
        ("names: [yoga, archery\n", "YAML"),
        ("Olympic 4\npolo 0\ngolf 1\njudo 2\nski 3\n", "'Olympic 4' may be a title"),
        ('{"yoga": "sport"}', "must hold a list of names"),
    ],
    ids=range(20),
)
def test_read_class_list_rejects_ambiguous_file(tmp_path, text, message):
    with pytest.raises(InputError, match=f"classes.txt.*{message}"):
        read_list(tmp_path, text)


def test_read_class_list_parses_official_files(data):
    for file, size, second in [
        ("ucf101/classInd.txt", 101, "ApplyLipstick"),
        ("kinetics400/label_map.txt", 400, "air drumming"),
        ("uav_human/actions.csv", 155, "eat snacks"),
        ("diving48/Diving48_vocab.json", 48, "Back 15som 15Twis FREE"),
    ]:
        classes = read_class_list(data / "index" / file).names
        assert (len(classes), classes[1]) == (size, second)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("text", "labels"),
    [
        ("Sports\nyoga\narchery\nrowing", [None]),
        ("ucf101\nyoga\narchery\nrowing", [0]),
        ("sports\nyoga\narchery\nrowing", range(3)),
        ("Sports\nPolo\nGolf", ["polo", "golf"]),
        ("SPORTS\nPolo\nGolf\nJudo", [None]),
        ("Sports\nGolf\nJudo\nPolo\nSki\nYoga", [None]),
        ("Sports\nYoga\nPolo\nSki\nGolf\nJudo", ["yoga", "polo", "ski", "golf", "judo"]),
        ("Sports\nYoga\nArchery\nBowling", [None]),
        ("Sports\nYoga\nArchery\nBowling", ["yoga"]),
        ("Sports\nYoga\nArchery\nBowling", [0]),
        ("animals\ndog\ncat\nbird", [None]),
        ("Yoga poses\nTree pose\nDownward dog\nCobra", [None]),
        ("Exercises\nSquats\nPush ups\nLunges", ["squats"]),
        ("Workout\nSquat\nLunge\nPlank", [None]),
        ("Kitchen\nStir\nChop\nPour", ["stir"]),
        ("swimming style\nfront crawl\nbutterfly", [None]),
    ],
)
def test_match_labels_rejects_unconfirmed_title(tmp_path, text, labels):
    with pytest.raises(InputError, match=r"may be a title.*delete it.*header 'name'"):
        match_labels(create_videos(*labels), read_list(tmp_path, text))
    match_labels(create_videos(*labels), read_list(tmp_path, f"name\n{text}"))
    match_labels(create_videos(*labels), read_list(tmp_path, text.partition("\n")[2]))


@pytest.mark.parametrize("title", ["Ball Games", "== Sports ==", "**Sports**", "// Sports"])
def test_read_class_list_refuses_decorated_title_and_file_name(tmp_path, title):
    (tmp_path / "ball_games.txt").write_text(f"{title}\nPolo\nGolf\nTennis\n")
    with pytest.raises(InputError, match=r"row 1.*may be a title"):
        read_class_list(tmp_path / "ball_games.txt")


@pytest.mark.parametrize(
    "text",
    [
        "Yoga\nArchery\nBowling",
        "tennis\ngolf\npolo",
        "chess\ngo\npoker",
        "playing drums\nyoga\nrowing",
        "JumpingJacks\nSquat\nPlank",
        "push ups\nsquats\nplank",
        "background\nKata 1\nKata 2",
        "none\nwalking\nsitting\nrunning",
    ],
)
def test_match_labels_accepts_bare_list_without_labels(tmp_path, text):
    class_list = read_list(tmp_path, text)
    assert match_labels(create_videos(None), class_list).isna().all()
    assert (class_list.names, class_list.title_possible) == (text.split("\n"), True)


def test_match_labels_accepts_bundled_class_lists_without_labels():
    paths = list(get_resource_directory("data_manifests").glob("*/*classes.txt"))
    assert len(paths) == 4
    for path in paths:
        match_labels(create_videos(None), read_class_list(path))


def test_drop_title_removes_first_line_only_when_head_has_one_output_fewer(tmp_path):
    class_list = read_list(tmp_path, "Winter\nLuge\nCurling")
    assert class_list.drop_title(2) == ["Luge", "Curling"]
    assert class_list.drop_title(3) == class_list.drop_title(400) == ["Winter", "Luge", "Curling"]
    assert read_class_list(class_list.names).drop_title(2) == class_list.names


def test_read_class_list_sorts_set_and_marks_it_unordered():
    assert read_class_list({"b", "a"}) == ClassList(["a", "b"], ordered=False)


def test_match_labels_rejects_title_that_shifts_the_base_of_class_directories(tmp_path):
    videos = create_videos(1, 2, directories=["polo", "golf"])
    with pytest.raises(InputError, match="'sports' may be a title"):
        match_labels(videos, read_list(tmp_path, "sports\npolo\ngolf"))


def test_match_labels_requires_a_video_of_the_first_line_only_for_training(tmp_path):
    classes = read_list(tmp_path, "yoga\npolo\ngolf\njudo")
    assert match_labels(create_videos("polo"), classes).tolist() == ["polo"]
    with pytest.raises(InputError, match="'yoga' may be a title"):
        match_labels(create_videos("polo"), classes, training=True)


def test_match_labels_accepts_alphabetical_list_whose_first_line_has_no_video(tmp_path):
    classes = read_list(tmp_path, "Archery\nBowling\nGolf\nPolo\nYoga")
    assert match_labels(create_videos("polo"), classes).tolist() == ["Polo"]


def test_match_labels_accepts_unusual_first_line_when_label_confirms_it(tmp_path):
    classes = read_list(tmp_path, "CPR\nyoga\narchery\nrowing")
    assert match_labels(create_videos("cpr"), classes).tolist() == ["CPR"]
