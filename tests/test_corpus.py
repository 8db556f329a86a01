import csv
import gzip
import io
import json
import os
import tracemalloc
from unittest import mock

import fsspec
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st
from world import put, tar

from vaeclip import VaeclipError, storage
from vaeclip.corpus import images, json_tables
from vaeclip.corpus.finder import ImageFinder, TableImages
from vaeclip.corpus.images import fetch, image_names
from vaeclip.corpus.labels import class_name, order_classes
from vaeclip.corpus.posts import read_posts
from vaeclip.corpus.settings import CorpusSettings
from vaeclip.corpus.sources import find_sources
from vaeclip.errors import redact

HEADER = ["id", "text", "image", "label"]
ROWS = [
    ["1234567890123456789", 'He said "no", twice;\nthen left', "img/a.jpg", "fake"],
    ["007", "NA", "img/b.jpg", "real"],
    ["007", "null", "", ""],
    ["8", "你好，世界", "img/gone.jpg", "real"],
]
EXPECTED = [
    ("1234567890123456789", 'He said "no", twice;\nthen left', [b"A"], "fake"),
    ("007", "NA", [b"B"], "real"),
    ("007", "null", [], None),
    ("8", "你好，世界", [], "real"),
]


def read(path, **settings):
    posts = []
    for source in find_sources(str(path)):
        for post in read_posts(source, CorpusSettings.of(settings))[1]:
            contents = dict(fetch(source.root, post["images"]))
            posts.append(post | {"contents": [contents[name] for name in post["images"]]})
    return posts


def essence(path, **settings):
    return [(post["id"], post["text"], post["contents"], post["label"]) for post in read(path, **settings)]


def delimited(rows, **options):
    csv.writer(text := io.StringIO(), **options).writerows(rows)
    return text.getvalue()


def workbook(rows, notes=False):
    book = openpyxl.Workbook()
    if notes:
        book.active.append(["Title", "Collected in May"])
    sheet = book.create_sheet("posts")
    for row in rows:
        sheet.append(row)
    book.save(content := io.BytesIO())
    return content.getvalue()


@pytest.fixture
def root(tmp_path):
    put(tmp_path / "img/a.jpg", "A")
    put(tmp_path / "img/b.jpg", "B")
    return tmp_path


CSV, RECORDS = delimited([HEADER, *ROWS]), [dict(zip(HEADER, row)) for row in ROWS]
LINES = "\n".join(map(json.dumps, RECORDS))
FORMS = {
    "plain.csv": CSV,
    "bom.csv": "\ufeff" + CSV,
    "windows-lines.csv": CSV.replace(";\n", ";\r\n"),
    "semicolons.csv": delimited([HEADER, *ROWS], delimiter=";"),
    "excel-hint.csv": "sep=;\n" + delimited([HEADER, *ROWS], delimiter=";"),
    "quoted.tsv": delimited([HEADER, *ROWS], delimiter="\t"),
    "title.csv": delimited([["Text", "", "", ""], [], HEADER, ROWS[0], [], ["", "", "", ""], *ROWS[1:], []]),
    "joined.csv": delimited([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "CAPITALS.CSV": CSV.replace("id,text,image,label", " ID ,Text,Image Path,LABEL").replace("fake", "Fake "),
    "backslashes.csv": CSV.replace("img/", "img\\"),
    "other-machine.csv": CSV.replace("img/", "C:\\Users\\me\\IMG\\"),
    "urls.csv": CSV.replace("img/", "https://example.invalid/x/").replace(".jpg", ".jpg?w=1"),
    "zipped.csv.gz": gzip.compress(CSV.encode()),
    "lines.jsonl": LINES + "\n\n",
    "numbers.jsonl": LINES.replace('"1234567890123456789"', "1234567890123456789").replace('""', "null"),
    "spellings.jsonl": LINES.replace('"label"', '"Label"', 1),
    "zipped.jsonl.gz": gzip.compress(LINES.encode()),
    "array.json": "\ufeff" + json.dumps(RECORDS, indent=2),
    "book.xlsx": workbook([["My export"], [], HEADER, *ROWS[:3], [], [8, *ROWS[3][1:]]], notes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_a_table_as_people_save_it_reads_like_a_clean_one(root, name):
    assert essence(put(root / name, FORMS[name])) == EXPECTED


@pytest.mark.parametrize("encoding", ["gb18030", "utf-16"])
def test_another_encoding_is_refused_until_it_is_named(root, encoding):
    path = put(root / "posts.csv", CSV.encode(encoding))
    with pytest.raises(VaeclipError, match="--encoding"):
        read(path)
    assert essence(path, encoding=encoding) == EXPECTED


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "", "empty"),
        ("a.csv", "x,y\n1,2\n", "--text-column"),
        ("a.csv", "id,text\n1,one\n2,two, three\n", "line 3: 3 cells"),
        ("a.csv", 'id,text\n1,"open\n2,two\n', "line 2"),
        ("a.csv", "text,Text\na,b\n", "two columns"),
        ("a.csv", "text,split\na,holdout\n", "holdout"),
        ("a.csv.gz", gzip.compress(CSV.encode())[:-12], "Cannot read"),
        ("a.jsonl", '{"text": "a"}\n{"text": \n', "line 2"),
        ("a.json", "[1]", "expected an object"),
        ("a.json", '[\n{"text": "a"},\n{"text": "b"}', "line 3: not valid JSON"),
        ("a.json", '[{"text": "a"} {"text": "b"}]', "Expecting ','"),
        ("a.json", '[{"text": "a"}]\n[{"text": "b"}]', "line 2: not valid JSON .Extra data"),
        ("a.xlsx", "text", "not a readable workbook"),
        ("a.xlsx", workbook([["id", "text"], [1234567890123456789, "a"]]), "15 digits"),
        ("a.parquet", "text", "not a readable Parquet"),
        ("a.tar", tar({"0.jpg": b"A", "0.txt": b"a"})[:1024], "cut short"),
        ("a.pkl", "x", "Cannot tell the format"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_refusal_names_its_cause(tmp_path, name, content, cause):
    with pytest.raises(VaeclipError, match=cause):
        read(put(tmp_path / name, content))


texts = st.text(st.characters(exclude_categories=["Cs", "Cc"], include_characters='\n\t",;|'), min_size=1, max_size=30)


@given(st.lists(texts.filter(str.strip), min_size=1, max_size=6), st.sampled_from(",;\t|"))
def test_any_text_survives_a_delimited_file(tmp_path_factory, cells, delimiter):
    rows = [["id", "text", "label"], *([n, cell, "real"] for n, cell in enumerate(cells))]
    path = put(tmp_path_factory.getbasetemp() / "any.csv", delimited(rows, delimiter=delimiter))
    assert [post["text"] for post in read(path)] == [cell.strip() for cell in cells]


@given(st.lists(texts.filter(str.strip), min_size=1, max_size=6), st.sampled_from([None, 2]), st.integers(1, 40))
def test_a_json_array_reads_alike_wherever_its_chunks_end(tmp_path_factory, cells, indent, chunk):
    records = [{"id": 10**18 + n, "text": cell, "more": [{"a": "]"}]} for n, cell in enumerate(cells)]
    path = put(tmp_path_factory.getbasetemp() / "any.json", json.dumps(records, indent=indent))
    with mock.patch.object(json_tables, "_CHUNK", chunk):
        assert [(post["id"], post["text"]) for post in read(path)] == [
            (str(record["id"]), record["text"].strip()) for record in records
        ]


def test_a_json_array_is_not_held_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(json_tables, "_CHUNK", 2**12)
    path = put(tmp_path / "a.json", json.dumps([{"text": "x" * 1000}] * 8000))
    tracemalloc.start()
    posts = sum(1 for _ in read_posts(*find_sources(str(path)), CorpusSettings())[1])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert posts == 8000 and peak < path.stat().st_size / 4


def test_bare_quotes_in_a_tsv_swallow_no_rows(tmp_path):
    path = put(tmp_path / "a.tsv", 'id\ttext\n1\t"opens\n2\tmiddle\n3\tcloses"\n')
    assert [post["text"] for post in read(path)] == ['"opens', "middle", 'closes"']


def test_columns_can_be_named_and_the_rest_are_carried(root):
    path = put(root / "a.csv", "words,text,status,pic\nhello,other,ok,a\n")
    (post,) = read(path, text_column="Words", image_column="pic")
    assert (post["id"], post["text"], post["contents"]) == ("a.csv:1", "hello", [b"A"])
    assert (post["source_text"], post["source_status"]) == ("other", "ok")
    with pytest.raises(VaeclipError, match="no column 'wrods'"):
        read(path, text_column="wrods")


@pytest.mark.parametrize(
    "cell", ["a.jpg|b.jpg", "a.jpg, b.jpg", "a.jpg;b.jpg", '["a.jpg", "b.jpg"]', "['a.jpg', 'b.jpg']"]
)
def test_a_cell_may_name_several_images(cell):
    assert image_names(cell) == ["a.jpg", "b.jpg"]
    assert image_names("Paris, 2015.jpg") == ["Paris, 2015.jpg"]


def test_a_missing_image_is_never_taken_for_its_namesake(tmp_path):
    put(tmp_path / "real/1.jpg", "one")
    put(tmp_path / "real/2.jpg", "two")
    put(tmp_path / "other/2.jpg", "not two")
    path = put(tmp_path / "a.csv", "text,image\na,fake/1.jpg\nb,2.jpg\nc,1\n")
    assert [post["contents"] for post in read(path)] == [[], [], [b"one"]]


def test_many_tables_in_an_object_store_share_one_listing_of_its_images(tmp_path, monkeypatch):
    files = {f"img/{n % 20}/{n}.jpg": b"%d" % n for n in range(40)}
    files |= {f"{n}.csv": f"text,image\na,img/{n}/{n}.jpg\nb,{n + 20}\nc,gone.jpg\n".encode() for n in range(10)}
    fsspec.filesystem("memory").pipe({f"/{tmp_path.name}/{name}": content for name, content in files.items()})
    sources, listed, listing = find_sources(root := f"memory://{tmp_path.name}"), [], storage.listing
    monkeypatch.setattr(storage, "listing", lambda url: listed.append(url) or listing(url))
    finder = ImageFinder(root)
    found = [
        post["images"]
        for source in sources
        for post in read_posts(source, CorpusSettings(), TableImages(finder, source.name))[1]
    ]
    assert found == [names for n in range(10) for names in ([f"img/{n}/{n}.jpg"], [f"img/{n}/{n + 20}.jpg"], [])]
    assert max(map(listed.count, listed)) == 2  # once for the names, and once for the stamps


def test_linked_images_are_followed(root):
    os.symlink(root / "img/a.jpg", root / "img/link.jpg")
    assert read(put(root / "a.csv", "text,image\nx,img/link.jpg\n"))[0]["contents"] == [b"A"]


@pytest.mark.parametrize(
    "column", [[b"A", None, b"C"], [{"bytes": b"A", "path": "x"}, None, {"bytes": b"C", "path": None}]]
)
def test_parquet_may_hold_the_images(tmp_path, column):
    posts = pa.table(
        {"key": [2**63 - 1, 1, 2], "caption": list("abc"), "url": ["https://example.invalid/x.jpg"] * 3, "jpg": column}
    )
    pq.write_table(posts, tmp_path / "0.parquet", row_group_size=2)
    assert essence(tmp_path) == [(str(2**63 - 1), "a", [b"A"], None), ("1", "b", [], None), ("2", "c", [b"C"], None)]


SAMPLES = {
    "0.jpg": b"A",
    "0.txt": b"first\n",
    "0.json": b'{"label": "fake", "url": "u"}',
    "1.png": b"B",
    "1.txt": b"second",
}


@pytest.mark.parametrize("form", ["00000.tar", "00000.tar.gz", "folder"])
def test_samples_in_a_tar_or_a_folder(tmp_path, monkeypatch, form):
    if form == "folder":
        for name, content in SAMPLES.items():
            put(tmp_path / "00000" / name, content)
    else:
        put(tmp_path / form, gzip.compress(tar(SAMPLES)) if form.endswith("gz") else tar(SAMPLES))
    if not form.endswith("gz"):  # img2dataset's index describes the same posts, and must not double them
        pq.write_table(pa.table({"caption": ["first", "second"]}), tmp_path / "00000.parquet")
    put(tmp_path / "00000_stats.json", "{}")
    monkeypatch.setattr(images, "_BYTES_AT_ONCE", 0)
    for corpus in (tmp_path, f"{tmp_path}/*", f"{tmp_path}/0000?*"):
        assert [row[1:] for row in essence(corpus)] == [("first", [b"A"], "fake"), ("second", [b"B"], None)]


@pytest.mark.parametrize("form", ["tar", "parquet"])
def test_the_images_in_one_file_are_fetched_a_bounded_part_at_a_time(tmp_path, monkeypatch, form):
    contents = [bytes([n]) * 100 for n in range(7)]
    if form == "tar":
        put(tmp_path / "a.tar", tar({f"{n}.jpg": content for n, content in enumerate(contents)}))
    else:
        pq.write_table(pa.table({"image": [contents[:1], contents[1:5], contents[5:]]}), tmp_path / "a.parquet")
    references, opened, stream = [name for post in read(tmp_path) for name in post["images"]], [], storage.stream
    monkeypatch.setattr(images, "_BYTES_AT_ONCE", 250)
    monkeypatch.setattr(storage, "stream", lambda url, **options: opened.append(url) or stream(url, **options))
    assert list(fetch(str(tmp_path), references)) == list(zip(references, contents)) and len(opened) == 3


def test_folders_and_globs_of_tables(root):
    put(root / "2023/a.csv", delimited([HEADER, *ROWS[:2]]))
    put(root / "2024/b.jsonl", "\n".join(map(json.dumps, RECORDS[2:])))
    assert essence(root) == essence(f"{root}/20*/*") == EXPECTED
    assert essence(f"{root}/**/*.csv") == EXPECTED[:2]
    put(root / "2024/_temporary/0/b.jsonl", json.dumps(RECORDS[0]))
    put(root / "2023/.ipynb_checkpoints/a.csv", CSV)
    put(root / "2023/._a.csv", b"\0\5")
    put(root / "2023/_manifest.json", '{"exported": "by another tool"}')
    put(root / "2024/results/_manifest.json", '{"kind": "scores", "format_version": 1, "files": {"part-0.csv": null}}')
    put(root / "2024/results/part-0.csv", CSV)
    assert essence(root) == essence(f"{root}/**") == essence(f"{root}/202[34]") == EXPECTED
    with pytest.raises(VaeclipError, match="Found no posts"):
        read(f"{root}/absent/*.csv")


@pytest.mark.parametrize("corpus", ["", "/*/*.csv", "/**/*.csv"])
def test_a_folder_that_cannot_be_listed_is_never_passed_over(tmp_path, monkeypatch, corpus):
    files = fsspec.filesystem("memory")
    files.pipe({f"/{tmp_path.name}/{day}/a.csv": b"text\nhello\n" for day in ("monday", "tuesday")})
    assert len(find_sources(url := f"memory://{tmp_path.name}{corpus}")) == 2

    ls = type(files).ls

    def throttled(self, path, **options):
        if path.endswith("tuesday"):
            raise OSError("Please reduce your request rate")
        return ls(self, path, **options)

    monkeypatch.setattr(type(files), "ls", throttled)
    monkeypatch.setattr("time.sleep", lambda seconds: None)
    with pytest.raises(VaeclipError, match="tuesday.*request rate"):
        find_sources(url)


def test_fakenewsnet_tables(tmp_path):
    put(
        tmp_path / "politifact_fake.csv",
        "id,news_url,title,tweet_ids\np1,example.invalid/a,Aliens," + "123456789\t" * 20_000 + "\n",
    )
    put(tmp_path / "gossipcop_real.csv", "id,news_url,title,tweet_ids\ng1,example.invalid/b,Wedding,\n")
    assert essence(tmp_path) == [("g1", "Wedding", [], "real"), ("p1", "Aliens", [], "fake")]


def test_fakenewsnet_crawl(tmp_path):
    article = {"title": "Aliens", "text": "They came.", "top_img": "https://example.invalid/ufo.jpg"}
    put(tmp_path / "politifact/fake/p1/news content.json", json.dumps(article))
    put(tmp_path / "politifact/fake/p1/ufo.jpg", "U")
    put(tmp_path / "politifact/fake/p2/tweets/1.json", "{}")
    put(tmp_path / "politifact/real/p3/news content.json", '{"title": "Budget"}')
    assert essence(tmp_path) == [
        ("p1", "Aliens\nThey came.", [b"U"], "fake"),
        ("p2", None, [], "fake"),
        ("p3", "Budget", [], "real"),
    ]


def test_mediaeval_in_its_original_layout(tmp_path):
    header = "tweetId\ttweetText\tuserId\timageId(s)\tusername\ttimestamp\tlabel\n"
    put(tmp_path / "devset/posts.txt", header + '1\t"Sharks\t5\tsandyA_fake_01 , sandy_real_2\tu\tt\thumor\n')
    put(tmp_path / "testset/posts_groundtruth.txt", header + "2\tHi\t5\tnepal_04\tu\tt\treal\n")
    put(tmp_path / "testset/posts.txt", header)
    put(tmp_path / "devset/images/sandy/fakes/sandyA_fake_01.jpg", "S")
    assert essence(tmp_path) == [("1", '"Sharks', [b"S"], "fake"), ("2", "Hi", [], "real")]
    assert [(post["split"], post["event"]) for post in read(tmp_path)] == [("train", "sandy"), ("test", "nepal")]


@pytest.mark.parametrize(
    ("name", "posts", "test", "pictured"),
    [
        ("mediaeval", 17_857, 2228, 14_878),
        ("weibo", 9527, 1996, 166),
        ("verite/VERITE.csv", 438, 0, 438),
        ("flickr8k", 15_000, 5000, 15_000),
    ],
)
def test_the_published_corpora(corpora, name, posts, test, pictured):
    found = [post for source in find_sources(str(corpora / name)) for post in read_posts(source, CorpusSettings())[1]]
    assert (
        len(found),
        sum(post["split"] == "test" for post in found),
        sum(bool(post["images"]) for post in found),
    ) == (posts, test, pictured)


def test_which_class_is_real():
    assert list(map(class_name, ["Ｆａｋｅ", " fake.", "NA", "none"])) == ["fake", "fake", None, "none"]
    assert order_classes(["rumor", "non-rumor"], None) == ["non-rumor", "rumor"]
    assert order_classes([class_name("1.0"), class_name("0")], "1") == ["1", "0"]
    for labels in (["0", "1"], [class_name("True", "is_fake"), class_name("False", "is_fake")]):
        with pytest.raises(VaeclipError, match="--real-label"):
            order_classes(labels, None)


def test_credentials_are_removed_from_messages():
    message = "s3://KEY:se/cr+et@bucket/a@2x.jpg and https://host/x?sig=abc&t=1 and s3://bucket/part-?.csv"
    assert redact(message) == "s3://bucket/a@2x.jpg and https://host/x and s3://bucket/part-?.csv"
