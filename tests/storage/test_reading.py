import io
import json
import multiprocessing

import pytest
from PIL import Image

from relax_core import UserError
from relax_core.cli import main
from relax_core.data.rows import read_rows
from relax_core.data.tables import open_table
from relax_core.storage import cache, s3

pytestmark = pytest.mark.slow  # A new server takes fifteen seconds to accept writes freely.


def lines(numbers):
    return "".join(json.dumps({"prompt": f"{n}?", "label": n}) + "\n" for n in numbers).encode()


def labels(path):
    table = open_table(path)
    return [record.columns["label"] for record in table.read(range(len(table)))]


@pytest.fixture
def downloads(files, tmp_path, monkeypatch):
    """Lists the objects downloaded so far, by this process or a forked one."""
    log, get_file = tmp_path / "downloads", type(files)._get_file
    log.touch()

    async def noted(self, source, *args, **kwargs):
        with log.open("a") as file:
            file.write(source.rpartition("/")[2] + "\n")
        return await get_file(self, source, *args, **kwargs)

    monkeypatch.setattr(type(files), "_get_file", noted)
    return lambda: log.read_text().split()


def test_the_server_is_on_loopback_alone(server, files, url):
    files.pipe(f"{url}/a", b"a")
    connections = server.process.net_connections("inet")
    assert {end.ip for connection in connections for end in (connection.laddr, connection.raddr) if end} == {
        "127.0.0.1"
    }


def test_globs_and_slices(files, url):
    for name, numbers in {"b.jsonl": [3, 4], "a.jsonl": [1, 2], "deep/c.jsonl": [5], "x[1].json": [6]}.items():
        files.pipe(f"{url}/{name}", lines(numbers))
    assert labels(f"{url}/b.jsonl") == [3, 4]
    assert labels(f"{url}/*.jsonl") == [1, 2, 3, 4]
    assert labels(f"{url}/**/*.jsonl@[1:-1]") == [2, 3, 4]
    assert labels(f"{url}/x[1].json") == [6]
    assert open_table(f"{url}/b.jsonl").read([1])[0].place == f"{url}/b.jsonl, row 2"


def test_an_object_is_downloaded_again_only_when_it_changes(files, url, downloads):
    for numbers, count in (([1, 2], 1), ([1, 2], 1), ([1, 3], 2)):
        files.pipe(f"{url}/a.jsonl", lines(numbers))
        assert labels(f"{url}/a.jsonl") == numbers
        assert len(downloads()) == count


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_the_processes_of_a_node_share_one_download(files, url, downloads):
    files.pipe(f"{url}/a.jsonl", lines(range(200_000)))
    item, context = s3.named(f"{url}/a.jsonl"), multiprocessing.get_context("fork")
    together = context.Barrier(4)

    def fetch():
        together.wait(30)
        assert cache.local_file(item).stat().st_size == item.size

    processes = [context.Process(target=fetch, daemon=True) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join(60)
    assert [process.exitcode for process in processes] == [0] * 4
    assert downloads() == ["a.jsonl"]


def test_an_object_that_changes_under_a_download_is_not_cached(files, url):
    files.pipe(f"{url}/a.jsonl", lines([1]))
    listed = s3.named(f"{url}/a.jsonl")
    files.pipe(f"{url}/a.jsonl", lines([2]))
    with pytest.raises(UserError, match="changed while"):
        cache.local_file(listed)
    files.pipe(f"{url}/a.jsonl", lines([1]))
    assert labels(f"{url}/a.jsonl") == [1]


def test_a_changed_model_shares_its_other_files(files, url, downloads):
    files.pipe({f"{url}/m/{name}": b"1" for name in ("config.json", "model.safetensors", "pytorch_model.bin")})
    files.pipe(f"{url}/m-2/other.json", b"1")
    first = cache.local_model(f"{url}/m")
    files.pipe(f"{url}/m/config.json", b"2")
    second = cache.local_model(f"{url}/m/")
    assert [(folder / "config.json").read_text() for folder in (first, second)] == ["1", "2"]
    assert downloads() == ["config.json", "model.safetensors", "config.json"]


def test_media_is_found_beside_its_rows(files, url):
    from relax_core.data.media_files import image_size

    Image.new("RGB", (5, 3)).save(image := io.BytesIO(), "png")
    files.pipe(f"{url}/images/a.png", image.getvalue())
    files.pipe(f"{url}/rows/a.jsonl", json.dumps({"prompt": "<image>What?", "images": ["../images/a.png"]}).encode())
    (row,) = read_rows(f"{url}/rows/a.jsonl", None, None)
    assert image_size(row.prompt[0]["content"][0]["image"]) == (5, 3)


@pytest.mark.parametrize(
    ("setting", "words"),
    [
        ("data.path={url}/none.jsonl", "There is no data file s3://"),
        ("data.path={url}/*.jsonl", "There is no data file s3://"),
        ("data.path=s3://no-such-bucket/*.jsonl", "s3://no-such-bucket"),
        ("model.path={url}", "holds no model"),
        ("model.path=s3://", "names no bucket"),
        ("model.path=s3://me:hunter2@relax/model", "with no credentials"),
    ],
)
def test_a_wrong_address_is_a_users_error(url, run_settings, capsys, setting, words):
    assert main(["check", *run_settings, setting.format(url=url)]) == 2
    error = capsys.readouterr().err
    assert words in error and "hunter2" not in error


def test_wrong_credentials_are_named(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    with pytest.raises(UserError, match="AWS_SECRET_ACCESS_KEY"):
        open_table(f"{url}/a.jsonl")
