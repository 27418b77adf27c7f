import json
import logging
import os
import re
import socket

import pytest

from rl_checkpoint import Checkpointer, CheckpointError, SaveConfig
from rl_checkpoint.cli.main import main
from rl_checkpoint.site import Profile, load_profile

TEXT = (
    '# Café – our site\nscheduler = "slurm"\ncores = 12\ngrace_seconds = 90\nthreads = 3\nbatch_size = 64\n'  # noqa: RUF001
)
LAB = Profile(
    name="lab", scheduler="slurm", cores=12, grace_seconds=90, threads=3, config=SaveConfig(batch_size=64)
)


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    for name in ("RL_CHECKPOINT_PROFILE", "RL_CHECKPOINT_PROFILE_PATH", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr(socket, "gethostname", lambda: "laptop")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def lab(tmp_path):
    (tmp_path / "lab.toml").write_text(TEXT)
    return tmp_path / "lab.toml"


@pytest.mark.parametrize(
    "host", ["corona", "corona82", "CORONA1.llnl.gov", "corona7.llnl.gov.", " corona2\r"]
)
def test_a_host_is_known_less_its_digits_and_domain(host):
    profile = load_profile(host=host)
    assert (profile.name, profile.scheduler, profile.cores, profile.measured) == ("corona", "flux", 48, False)
    assert profile.config == SaveConfig()


@pytest.mark.parametrize(
    "host",
    ["cor", "coronavirus1", "mycorona1", "corona-login1", "corona-1", "a.corona", "10.0.0.1", "../corona"],
)
def test_any_other_host_is_generic_and_says_so(host):
    profile = load_profile(host=host)
    assert profile == Profile() and not profile.from_file
    assert host in profile.reason


def test_the_argument_comes_before_the_variable_and_that_before_the_host(lab, monkeypatch):
    monkeypatch.setattr(socket, "gethostname", lambda: "corona3")
    for blank in ("", " \r"):
        monkeypatch.setenv("RL_CHECKPOINT_PROFILE", blank)
        assert load_profile().name == "corona"
    for choice in (str(lab), "~/lab.toml", "lab.toml\r"):
        monkeypatch.setenv("RL_CHECKPOINT_PROFILE", choice)
        assert load_profile() == load_profile(host="corona1") == LAB
    assert load_profile("Generic").name == "generic"


def test_a_users_own_files_are_found_by_host_and_come_first(tmp_path, monkeypatch, caplog):
    own, team = tmp_path / ".config/rl-checkpoint/profiles", tmp_path / "team"
    for folder, cores in ((own, 5), (team, 7)):
        folder.mkdir(parents=True)
        (folder / "corona.toml").write_text(f"cores = {cores}")
    (own / "Lab-Login.TOML.txt").write_text("cores = 9")
    assert load_profile(host="corona1").cores == 5
    monkeypatch.setenv("RL_CHECKPOINT_PROFILE_PATH", f"absent::{team}")
    assert (load_profile(host="corona1").cores, load_profile(host="lab-login2").cores) == (7, 9)
    assert "cannot look for profiles in absent" in caplog.text


@pytest.mark.parametrize(
    ("choice", "said"),
    [
        ("corna", "nearest is 'corona'"),
        ("corona1", "unknown"),
        ("corona.toml", "No such file"),
        ("./", "directory"),
    ],
)
def test_one_that_is_asked_for_and_absent_is_an_error(choice, said, monkeypatch):
    with pytest.raises(CheckpointError, match=said):
        load_profile(choice)
    monkeypatch.setenv("RL_CHECKPOINT_PROFILE", choice)
    with pytest.raises(CheckpointError, match=f"RL_CHECKPOINT_PROFILE: .*{said}"):
        load_profile()


@pytest.mark.parametrize("choice", ["", 3, b"corona", SaveConfig(), "a\0.toml"])
def test_what_is_no_name_or_path_is_refused(choice):
    with pytest.raises(CheckpointError):
        load_profile(choice)


SPELLINGS = {
    "plain": TEXT,
    "no last line end": TEXT.rstrip(),
    "tabs and indents": TEXT.replace(" = ", "\t=  ").replace("\n", "  \n\n\t"),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_it_reads_the_same_however_it_was_saved(lab, spelling):
    for encoding in ("utf-8", "utf-8-sig", "cp1252"):
        for line_end in ("\n", "\r\n", "\r", "\r\r\n"):
            lab.write_bytes(SPELLINGS[spelling].replace("\n", line_end).encode(encoding))
            assert load_profile(lab) == LAB, (encoding, line_end)


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_wide_encoding_is_named(lab, encoding):
    lab.write_text(TEXT, encoding)
    with pytest.raises(CheckpointError, match=r"UTF-16 .*save it as UTF-8"):
        load_profile(lab)


@pytest.mark.parametrize(
    ("plain", "lookalike", "encoding"),
    [
        *((" =", "\u00a0=", encoding) for encoding in ("utf-8", "cp1252")),
        *(('"slurm"', "\u201cslurm\u201d", encoding) for encoding in ("utf-8", "cp1252")),
        *(("\n", f"\n{invisible}", "utf-8") for invisible in "\ufeff\u200b"),
    ],
)
def test_a_character_that_only_looks_right_is_named_with_its_line(lab, plain, lookalike, encoding):
    lab.write_text(TEXT.replace(plain, lookalike), encoding)
    with pytest.raises(CheckpointError, match=r"line 2.*scheduler.*straight quotes and plain spaces"):
        load_profile(lab)


@pytest.mark.parametrize("end", ["", "\n"])
@pytest.mark.parametrize("mark", ["\u2028", "\u2029", "\x85"])
def test_a_comment_runs_to_the_end_of_its_line(lab, mark, end):
    lab.write_text(f"threads = 2 # pasted{mark}batch_size = 1{end}")
    commented = load_profile(lab)
    lab.write_text("threads = 2")
    assert commented == load_profile(lab)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        (b"batchsize = 1", "unknown key 'batchsize'; the nearest is 'batch_size'"),
        (b"GRACE = 1", "the nearest is 'grace_seconds'"),
        (b"[save]\nbatch_size = 1", "'save' is a table"),
        (b"cores = 1\r\ncores = 2", "set twice (at line 2, column 10): 'cores = 2'"),
        (b'cores = "4"', "cores must be an integer"),
        (b"threads = true", "threads must be an integer"),
        (b"writers = 0", "writers must be at least 1"),
        (b"batch_size = 1.5", "batch_size must be an integer"),
        (b"batch_size = 1\xc2\xa0000", "line 1"),
        (b"grace_seconds = 1,5", "line 1"),
        (b"grace_seconds = nan", "grace_seconds must be"),
        (b"grace_seconds = inf", "grace_seconds must be finite"),
        (b"grace_seconds = " + b"9" * 400, "too large"),
        (b"stream_every = 0", "stream_every must be"),
        (b'measured = "no"', "true or false"),
        (b'scheduler = "slurn"', "the nearest is 'slurm'"),
        (b"scheduler = slurm", "'scheduler = slurm'"),
        (b"scheduler = [1]", "scheduler must be a string"),
        *((b"threads = 2 # pasted%cbatch_size = 1" % control, "line 1") for control in b"\f\v\x1c"),
        (b"cores = 1\n\x1a", "line 2"),
        (b"cores = [", "not valid TOML"),
        (b"cores = " + b"[" * 5000, "not valid TOML"),
        (b"cores = 1\n" + "threads = 1".encode("utf-16"), "save it as UTF-8"),
        ("cores = 12".encode("utf-16")[:-1], "save it as UTF-8"),
        (bytes(64), "save it as UTF-8"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_faulty_file_is_refused_with_its_path_and_the_cause(lab, data, said):
    lab.write_bytes(data)
    with pytest.raises(CheckpointError, match=f"{re.escape(str(lab))}.*{re.escape(said)}"):
        load_profile(lab)


def test_pinning_is_offered_and_never_applied(lab, capsys):
    before = dict(os.environ)
    assert load_profile(lab).environment["OPENBLAS_NUM_THREADS"] == "3"
    assert load_profile().environment == {}
    assert main(["profile", "--profile", "lab.toml", "--env"]) == 0
    assert "export OMP_NUM_THREADS=3" in capsys.readouterr().out.splitlines()
    assert dict(os.environ) == before


def test_the_command_says_where_each_value_came_from(capsys):
    assert main(["profile", "--host", "corona82", "--json"]) == 0
    shown = json.loads(capsys.readouterr().out)
    assert (shown["name"], shown["cores"], shown["measured"]) == ("corona", 48, False)
    assert (shown["sources"]["cores"], shown["sources"]["batch_size"]) == (shown["path"], "default")
    assert main(["profile"]) == 0
    assert "generic applies: none was asked for, and host 'laptop'" in capsys.readouterr().out
    assert main(["profile", "--profile", "nowhere"]) == 1
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(("config", "batches"), [(None, 2), (SaveConfig(batch_size=32), 4)])
def test_a_checkpointer_uses_the_profile_unless_it_has_a_config(lab, caplog, config, batches):
    with (
        caplog.at_level(logging.INFO, "rl_checkpoint"),
        Checkpointer("memory://", profile=lab, config=config) as run,
    ):
        capture = run.capture("worker")
        for number in range(128):
            capture.begin(str(number), [1])
        assert capture.cut().complete and capture.metrics()["batches_saved"] == batches
    assert ("config= was given" if config else "applies: it was given as an argument") in caplog.text


def test_a_bad_profile_stops_a_writer_before_it_fences_and_never_stops_a_reader(monkeypatch):
    with Checkpointer("store") as run:
        monkeypatch.setenv("RL_CHECKPOINT_PROFILE", "nowhere")
        for arguments in ({}, {"profile": "nowhere", "config": SaveConfig()}):
            with pytest.raises(CheckpointError, match="nowhere"):
                Checkpointer("store", **arguments)
        run.save(1)
    with Checkpointer("store", read_only=True) as reader:
        assert reader.restore().step == 1
