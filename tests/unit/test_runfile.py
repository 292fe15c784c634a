import pytest

from phalanx.errors import PhalanxError
from phalanx.run import runfile


@pytest.fixture
def load(tmp_path):
    def read(text, *overrides):
        (tmp_path / "run.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
        return runfile.load(tmp_path / "run.toml", overrides)

    return read


def test_an_empty_file_gives_the_documented_defaults(load):
    run = load("")
    assert (run.network.topology, run.task.partition, run.task.model) == ("complete", "iid", "logistic")
    assert (run.training.algorithm, run.training.lr, run.training.momentum) == ("dsgd", 0.1, 0.9)
    assert (run.training.batch_size, run.aggregation.rule, run.attack.kind) == (32, "rtc+", "none")


def test_overrides_take_toml_values_or_bare_strings(load):
    run = load("seed = 1", "seed=3", "aggregation.rule=rtc+", "task.options.size=M", "network.topology=[[0, 1]]")
    assert (run.seed, run.aggregation.rule, run.task.options) == (3, "rtc+", {"size": "M"})
    assert run.network.topology == [[0, 1]]
    assert load("", "attack.kind=nan").attack.kind == "nan"


def test_paths_are_relative_to_the_run_file(load, tmp_path):
    run = load('[task]\nname = "mine.py:build"\ndata = "rows"')
    assert (run.task.name, run.task.data) == (f"{tmp_path}/mine.py:build", tmp_path / "rows")


def test_a_file_saved_on_windows_reads_the_same(load):
    assert load(b"\xef\xbb\xbfseed = 4\r\n[training]\r\nlr = 1\r\n") == load("seed = 4\n[training]\nlr = 1.0")


def test_members_have_one_order_however_the_peers_are_listed(load):
    peers = "".join(f'[[peers]]\nname = "{name}"\ncertificate = "c"\n' for name in ("s10", "s9", "a"))
    assert load(peers).members == ["a", "s9", "s10"]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[training]\nmomentun = 0.5", "training.momentun is not a known key; did you mean training.momentum"),
        ("[trainig]\nlr = 1", "did you mean training"),
        ("[network]\nrounds = 5", "did you mean rounds"),
        ("lr = 0.1", "did you mean training.lr"),
        ("[training]\nlr = -1", "training.lr = -1: should be greater than 0"),
        ("[training]\nlr = nan", "training.lr = nan: should be a finite number"),
        ("rounds = true", "rounds = True: should be a valid integer"),
        ('[task]\nmodel = "resnet"', "'logistic', 'mlp', 'cnn'"),
        ("[network]\ntopology = [[1]]", "network.topology should be a name"),
        ("[network]\nnodes = 1000000", "less than or equal to 1000"),
        ("task = 3", r"task should be a section"),
        ("seed = ", "not valid TOML.*"),
        ("seed = 1".encode("utf-16"), "not UTF-8"),
        ('[[faults]]\nkind = "kill"\nround = 1', "takes one `node`"),
        ('[[faults]]\nkind = "kill"\nnode = "node-9"\nround = 1', "node-9"),
        ('[[faults]]\nkind = "kill"\nnode = "node-1"\nround = 300', "never strike"),
        ('[[peers]]\nname = "../up"\ncertificate = "c"', r"peers\[0\].name"),
        ('[[peers]]\nname = "a"', r"peers\[0\].certificate is required"),
        ('[[peers]]\nname = "a"\ncertificate = "c"\naddress = "host"', "host:port"),
        ('[[peers]]\nname = "a"\ncertificate = "c"\n' * 2, "two .* are named 'a'"),
    ],
)
def test_a_fault_in_the_file_is_named_in_one_line(load, text, cause):
    with pytest.raises(PhalanxError, match=cause) as caught:
        load(text)
    assert "\n" not in str(caught.value)


@pytest.mark.parametrize("override", ["seed", "seed.low=1"])
def test_a_malformed_override_is_named(load, override):
    with pytest.raises(PhalanxError, match="--set"):
        load("seed = 1", override)
