"""Manifests, as people save them."""

import json

import fsspec
import pandas
import pytest
from remotes import serving

from viking_ray.errors import InvalidArgument
from viking_ray.ingest.manifest import read_manifest

URL = "https://me:s3cr3t@h.example/a.git"
CLEAN = f'source,to,ref,tags\n{URL},viking://resources/a,1.10,"k=v,x=y"\ncafé/décor,,0123456,\n'
ROWS = [
    {"source": URL, "to": "viking://resources/a", "ref": "1.10", "tags": ["k=v", "x=y"]},
    {"source": "café/décor", "ref": "0123456"},
]
SAVED = {
    "clean": CLEAN,
    "bom": CLEAN.replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode text": CLEAN.replace(",", "\t").replace("v\tx", "v,x").encode("utf-16"),
    "windows": CLEAN.replace("/décor", "\\décor").encode("cp1252"),
    "semicolons": "sep=;\n" + CLEAN.replace(",", ";"),
    "title": 'Sources, "draft\n,,,\n\n' + CLEAN.replace("\n", "\n,,,\n\n"),
    "header": CLEAN.replace("source,to,ref,tags", " Repo URL , Destination,BRANCH,Tags,Notes,"),
    "jsonl": "\n\n".join(map(json.dumps, ROWS)).replace('"1.10"', "1.10"),
    "fenced": f"```csv\n{CLEAN}```\n",
    "commented jsonl": "# Ours\n" + ",\n".join(map(json.dumps, ROWS)),
    "parquet": pandas.DataFrame(ROWS).to_parquet(),
    "pandas": pandas.DataFrame(ROWS).to_csv(),
}


@pytest.mark.parametrize("form", SAVED)
def test_every_form_reads_alike(folder, form):
    place = folder({"list": SAVED[form]})
    assert [(add.path, add.to, add.ref, add.tags) for add in read_manifest(str(place / "list"))] == [
        (URL, "viking://resources/a", "1.10", ["k=v", "x=y"]),
        (str(place / "café/décor"), "", "0123456", None),
    ]


def test_paths_are_relative_to_a_remote_manifest():
    content = b"path\ndocs/a, b.md\n"
    fsspec.filesystem("memory").pipe("/lists/m.csv", content)
    assert read_manifest("memory://lists/m.csv")[0].path == "memory://lists/docs/a, b.md"
    with serving(lambda _: (200, {}, content)) as server:
        assert read_manifest(f"http://{server.host}/m.csv?sig=x")[0].path == f"http://{server.host}/docs/a, b.md"


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (f"Title\nsource,exlude\n{URL},x", "line 2: the column 'exlude' is unknown. Name it exclude"),
        (f"soruce,to\n{URL},", "line 1: .* Name it source"),
        (f"source,tag\n{URL},v1", r"tags \(labels\) or ref"),
        (f"url,path\n{URL},x", "two columns give the source"),
        (f"{URL},main", "no column is named source"),
        (f'source,reason\na,"two\nlines"\n\n,{URL}', "line 5: it has no source"),
        (f"source,tags\n{URL},a=b,c=d", "line 2: it has more cells"),
        (f"source,to\na,{URL}", "line 2: the destination is no URI"),
        (f'source,to\na,\n"{URL},', "line 3: a quote is never closed"),
        (f"source,ref\na,{URL * 9}", "line 2: ref: .* 255"),
        (f'{{"source": "a"}}\n{{"source": "{URL}"', "line 2: it is not a JSON object"),
        (pandas.DataFrame({"source": [URL], "ref": [1.1]}).to_parquet(), "row 1: the ref is not text"),
        (b"PAR1", "damaged Parquet"),
        ("source\n\n", "lists no sources"),
    ],
    ids=lambda value: str(value)[:16],
)
def test_a_fault_is_located_and_shows_no_credentials(folder, content, message):
    with pytest.raises(InvalidArgument, match=message) as caught:
        read_manifest(str(folder({"list": content}) / "list"))
    assert "s3cr3t" not in str(caught.value) and caught.value.__context__ is None


@pytest.mark.parametrize(
    "text",
    [
        "source,Confirm removal,processing_mode\na,TRUE,vectors_only\nb,false,\n",
        '{"source": "a", "confirm_removal": true, "processing_mode": "vectors_only"}\n'
        '{"source": "b", "confirm_removal": false}\n',
    ],
)
def test_option_columns_are_honoured(tmp_path, text):
    (tmp_path / "manifest").write_text(text)
    rows = read_manifest(str(tmp_path / "manifest"))
    assert [(row.confirm_removal, row.processing_mode) for row in rows] == [(True, "vectors_only"), (False, None)]
    assert "confirm_removal" in rows[1].model_dump(exclude_unset=True)
