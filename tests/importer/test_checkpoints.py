"""Reading checkpoints, against TensorFlow's own reader, and refusing damaged ones."""

import random
import shutil

import cramjam
import numpy as np
import pytest
from helpers import SHARED, needs_shared, normal, python

import opkiln
from opkiln.dialects.importer import sorted_table
from opkiln.dialects.importer.checkpoint_files import Bundle, FirstFormat, box_of
from opkiln.signature import DTYPES

tf = pytest.importorskip("tensorflow", reason="needs the `models` extra")
v1 = tf.compat.v1
pytestmark = pytest.mark.xdist_group("models")
X = normal(2, 4)


def whole(reader, key):
    stored = reader.find(key.encode())
    return stored.read(stored.whole)


def assert_same(got, expected):
    assert (got.dtype, got.shape, got.tobytes()) == (expected.dtype, expected.shape, expected.tobytes())


def assert_as_tensorflow(prefix):
    theirs, ours = tf.train.load_checkpoint(str(prefix)), Bundle(prefix.with_name(f"{prefix.name}.index"))
    keys = [key for key, dtype in theirs.get_variable_to_dtype_map().items() if dtype != tf.string]
    assert keys
    for key in keys:
        assert_same(whole(ours, key), np.asarray(theirs.get_tensor(key)))


def save(prefix, entries):
    keys, parts, tensors = zip(*entries, strict=True)
    tf.raw_ops.SaveV2(prefix=str(prefix), tensor_names=keys, shape_and_slices=parts, tensors=tensors)


def test_every_dtype_in_shards_and_in_many_blocks(tmp_path):
    values = abs(normal(3, 5)) * 40 - 8
    save(tmp_path / "a", [(f"{kind}", "", values.astype(np.int8).astype(kind)) for kind in DTYPES])
    save(tmp_path / "b", [("scalar", "", np.float32(3)), ("empty", "", normal(0, 3)), ("words", "", b"text")])
    # A block holds 256 KiB.
    save(tmp_path / "c", [(f"{i}/" + "long" * 500, "", normal(2, seed=i)) for i in range(300)])
    tf.raw_ops.MergeV2Checkpoints(
        checkpoint_prefixes=[str(tmp_path / name) for name in "abc"],
        destination_prefix=str(tmp_path / "m"),
        delete_old_dirs=False,
    )
    assert (tmp_path / "m.data-00002-of-00003").is_file()
    assert_as_tensorflow(tmp_path / "m")
    with pytest.raises(opkiln.Error, match="'string' is not supported"):
        whole(Bundle(tmp_path / "m.index"), "words")


def test_pieces_serve_any_part(tmp_path):
    """The starts and lengths take one, two and three bytes in a piece's key."""
    array, cuts = normal(9000, 3), [(0, 63), (63, 1), (64, 8127), (8191, 1), (8192, 808)]
    save(tmp_path / "m", [("w", f"9000 3 {start},{size}:-", array[start : start + size]) for start, size in cuts])
    assert_as_tensorflow(tmp_path / "m")
    stored = Bundle(tmp_path / "m.index").find(b"w")
    assert_same(stored.read(box_of([(60, 8200), (1, 2)], stored.whole)), array[60:8260, 1:])
    with pytest.raises(opkiln.Error, match=r"does not fit in the shape \[9000, 3\]"):
        box_of([(8999, 2), None], stored.whole)
    with pytest.raises(opkiln.Error, match="hold 26997 of the values"):
        stored._replace(pieces=stored.pieces[:1] + stored.pieces[2:]).read(stored.whole)
    with pytest.raises(opkiln.Error, match="pieces overlap"):
        stored._replace(pieces=[stored.pieces[i] for i in (0, 1, 2, 1, 4)]).read(stored.whole)


@needs_shared
@pytest.mark.parametrize("name", ["basic_pitch", "dtln", "sparrow_mlp", "sparrow_ncf"])
def test_published_checkpoints(name):
    assert_as_tensorflow(SHARED / "published" / name / "saved_model/variables/variables")


def train(prefix, **saving):
    """Saves a model with a partitioned variable, and gives its result for X."""
    with tf.Graph().as_default(), v1.Session() as session:
        parts = v1.get_variable("w", [4, 6], partitioner=v1.fixed_size_partitioner(2, 1))
        y = tf.add(v1.placeholder(tf.float32, [2, 4], "x") @ parts, v1.get_variable("b", [6]), "y")
        session.run(v1.global_variables_initializer())
        v1.train.Saver(**saving).save(session, prefix)
        return session.run(y, {"x:0": X})


def run(path):
    return opkiln.compile(opkiln.import_graph(path, outputs=["y"]))(X)


@pytest.mark.parametrize(
    ("stem", "saving"), [("", {}), ("m.ckpt", {"write_version": 1}), ("m", {"write_version": 1, "sharded": True})]
)
def test_names_and_formats(tmp_path, stem, saving):
    expected = train(f"{tmp_path}/{stem}", **saving)
    np.testing.assert_allclose(run(tmp_path / f"{stem}.meta"), expected, atol=1e-5)


def test_weights_that_are_numbered_by_step(tmp_path):
    expected = train(f"{tmp_path}/m-20")
    graph = (tmp_path / "m-20.meta").rename(tmp_path / "m.meta")
    np.testing.assert_allclose(run(graph), expected, atol=1e-5)
    shutil.copy(tmp_path / "m-20.index", tmp_path / "m-30.index")
    with pytest.raises(opkiln.Error, match=r"m\.index: is missing.*copy the graph's file to m-30\.meta"):
        run(graph)


def test_tensorflow_is_not_imported_and_nothing_is_logged(tmp_path):
    train(f"{tmp_path}/m")
    script = """
        import sys, opkiln
        opkiln.lower(opkiln.import_graph(sys.argv[1], outputs=["y"]))
        assert "tensorflow" not in sys.modules
    """
    done = python(script, tmp_path / "m.meta")
    assert not done.stdout + done.stderr


def table(pairs, compress, change=bytes):
    """A table with right checksums, whatever `change` does to its first block."""

    def numbers(*values):
        digits = [[value >> shift & 0x7F for shift in range(0, max(value.bit_length(), 1), 7)] for value in values]
        return b"".join(bytes([*(digit | 0x80 for digit in each[:-1]), each[-1]]) for each in digits)

    def block(pairs, change):
        content = b"".join(numbers(0, len(k), len(v)) + k + v for k, v in pairs) + bytes([0, 0, 0, 0, 1, 0, 0, 0])
        content = change(bytes(cramjam.snappy.compress_raw(content)) if compress else content) + bytes([compress])
        return content + sorted_table.checksum(content).to_bytes(4, "little")

    first = block(pairs, change)
    index = block([(b"\xff", numbers(0, len(first) - 5))], bytes)
    return first + index + numbers(0, 0, len(first), len(index) - 5).ljust(40, b"\0") + sorted_table.MAGIC


def test_snappy_blocks(tmp_path):
    train(f"{tmp_path}/m")
    index = tmp_path / "m.index"
    index.write_bytes(table(sorted_table.entries(index.read_bytes()), compress=True))
    assert_as_tensorflow(tmp_path / "m")


def mutated(content, rng):
    at, (length, new) = rng.randrange(len(content)), rng.choice([(1, 1), (1, 1), (4, 4), (1, 0), (0, 1), (10**6, 0)])
    return content[:at] + rng.choice([rng.randbytes(new), b"\xff" * new, b"\x00" * new]) + content[at + length :]


@pytest.mark.parametrize("file", ["m.index", "m.data-00000-of-00001", "m"])
def test_damage_never_changes_a_value(tmp_path, file):
    train(f"{tmp_path}/m", write_version=1 if file == "m" else 2)

    def read():
        reader = FirstFormat([tmp_path / "m"]) if file == "m" else Bundle(tmp_path / "m.index")
        return [whole(reader, key).tolist() for key in "wb"]

    content, expected, rng, refused = (tmp_path / file).read_bytes(), read(), random.Random(0), 0
    for _ in range(200):
        (tmp_path / file).write_bytes(mutated(content, rng))
        try:
            assert read() == expected
        except opkiln.Error as error:
            refused += "damaged" in str(error)
    assert refused > 100


@pytest.mark.parametrize("compress", [False, True])
@pytest.mark.parametrize("file", ["m.index", "m"])
def test_nonsense_under_right_checksums_gives_values_or_an_error(tmp_path, file, compress):
    train(f"{tmp_path}/m", write_version=1 if file == "m" else 2)
    pairs, rng, refused = list(sorted_table.entries((tmp_path / file).read_bytes())), random.Random(1), 0
    for _ in range(400):
        (tmp_path / file).write_bytes(table(pairs, compress, lambda content: mutated(content, rng)))
        try:
            reader = FirstFormat([tmp_path / "m"]) if file == "m" else Bundle(tmp_path / file)
            whole(reader, "w"), whole(reader, "b")
        except opkiln.Error:
            refused += 1
    assert 120 < refused < 400
