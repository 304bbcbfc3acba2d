"""A problem's files, its vocabulary and its batches. None of this needs TensorFlow."""

import csv
import gzip
import io
import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import orchestrator as orch
from orchestrator.api.scoring import scores
from orchestrator.spec.problems import views
from workers.data.prepare import Preparer
from workers.seq import buckets
from workers.seq.corpus import Corpus
from workers.seq.texts import TextSources
from workers.seq.vocabulary import END, UNKNOWN, Vocabulary

PAIRS = [
    ("null", "NA"), ("007", "1,234"), ('"Well, no', "naïve; or, not"), ('he said "so"', 'a "b", c'),
    ("1.50", "nan"),
]  # fmt: skip
TABLE = {"source": "a", "target": "b"}


def written(dialect, rows=PAIRS, **options):
    csv.writer(text := io.StringIO(), dialect, **options).writerows([("a", "b"), *rows])
    return text.getvalue()


@pytest.fixture
def prepare(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def prepare(files, *more, **problem):
        for name, data in files.items():
            (tmp_path / name).write_bytes(data if isinstance(data, bytes) else data.encode())
        problems = [{"name": "p", "train": next(iter(files), None)} | problem, *more]
        job = orch.Job(model="lstm", problems=problems, train={"steps": 1})
        job.validate()
        return TextSources(Preparer(None, "", lambda _: None), 0), views(job.spec.problems)

    return prepare


def read(library, found):
    texts = library.train(found[0].origin)
    sides = (
        [line for block in texts.side(side) for line in block] for side in ("source", "target")
    )
    return list(zip(*sides, strict=True))


RAW = "a\tb\n" + "".join(f"{a}\t{b}\n" for a, b in PAIRS)


@pytest.mark.parametrize(
    "name, data",
    [
        ("raw.tsv", RAW),
        ("windows.tsv", RAW.replace("\n", "\r\n").encode("utf-16")),
        ("latin.tsv", f"My words\n\n{RAW}\n\t\n".encode("cp1252")),
        ("quoted.tsv", written("excel-tab")),
        ("all.tsv.gz", gzip.compress(written("excel-tab", quoting=csv.QUOTE_ALL).encode())),
        ("sheet.csv", written("excel").encode("utf-8-sig")),
        ("german.csv", written("excel", delimiter=";")),
        ("rows.jsonl", "".join(json.dumps({"a": a, "b": b}) + "\n" for a, b in PAIRS)),
    ],
    ids=lambda each: each if isinstance(each, str) and len(each) < 12 else "",
)
def test_text_in_a_table_stays_as_it_was_written(prepare, name, data):
    assert read(*prepare({name: data}, **TABLE)) == PAIRS


def test_parallel_files_pair_by_line_however_each_was_saved(prepare):
    sources = "\r\n".join(a for a, _ in PAIRS).encode("utf-16")
    targets = "".join(f" {b}\n" for _, b in PAIRS) + "\n\n"
    sides = {"source": "t.en", "target": "t.de"}
    assert read(*prepare({"t.en": sources, "t.de": targets}, train=sides)) == PAIRS
    with pytest.raises(orch.JobError, match=r"t.en has no line 6, but \S+t.de has"):
        read(*prepare({"t.de": targets.strip() + "\nmore"}, train=sides))


@pytest.mark.parametrize(
    "problems, message",
    [
        ([{"source": "aa", "target": "b"}], "problems.0.train: .* 'aa'. Did you mean 'a'"),
        ([{}], "is a table, so name its columns.*'a', 'b'"),
        ([{"source": "a"}], "problems.0.target: name the column"),
        ([TABLE | {"train": "x.tsvv"}], "doesn't exist. Did you mean 'x.tsv'"),
        ([TABLE | {"tokens": "word"}], "problems.0.tokens.source: this should be 'characters'"),
        ([TABLE | {"max_lenght": 3}], "problems.0.max_lenght: .* mean 'max_length'"),
        ([{"train": {"source": "x.tsv", "targets": "x.tsv"}}], "train.targets: .* mean 'target'"),
        ([TABLE | {"vocab_size": 9}], "every character or class is kept"),
        ([TABLE, {"name": "p", "copy": "p"}], "two problems are named 'p'"),
        ([TABLE, {"name": "q", "reverse": "pp"}], "Did you mean 'p'"),
        ([TABLE, {"name": "q", "reverse": "p", "tokens": "words"}], "takes all but its name"),
        ([{"target": "b"}, {"name": "q", "reverse": "p"}], "has no source to predict"),
    ],
)  # fmt: skip
def test_a_flawed_problem_is_refused_before_any_run(prepare, problems, message):
    with pytest.raises(orch.JobError, match=message):
        prepare({"x.tsv": RAW}, *problems[1:], **problems[0])


def test_variants_frame_the_same_rows_and_those_left_out_are_counted(prepare):
    rows = [("ab", "Y X"), ("b", "X"), ("abab", "X"), ("", "X")]
    variants = {"name": "back", "reverse": "p"}, {"name": "same", "copy": "p"}
    given = TABLE | {"tokens": {"target": "words"}, "max_length": 3}
    library, found = prepare({"x.csv": written("excel", rows)}, *variants, **given)
    vocabulary = Vocabulary.learned(found, library, print)
    assert vocabulary.tokens[3:] == ["<p>", "<back>", "<same>", "b", "a", "X", "Y"]
    corpora = [Corpus(view, library.train(view.origin), vocabulary, {}) for view in found]
    forth, back, same = ([a.tolist() for a in c.arrays(np.arange(2))] for c in corpora)
    assert forth == [[[3, 7, 6, 1], [3, 6, 1, 0]], [[3, 9, 8], [3, 8, 0]], [[9, 8, 1], [8, 1, 0]]]
    assert (back[0][0], back[2][0]) == ([4, 9, 8, 1], [7, 6, 1])
    assert (same[0][0], same[2][0]) == ([5, 7, 6, 1], [7, 6, 1])
    assert (corpora[0].too_long, corpora[0].blank, corpora[0].tokens(np.arange(2))) == (1, 1, 5)


@pytest.mark.parametrize("kind", ["characters", "words", "subwords"])
def test_tokens_give_their_text_back_from_the_stored_vocabulary_too(prepare, kind):
    lines = [f"the {a} cat sät on {b} mats 猫" for a in ("old", "odd", "bold") for b in range(30)]
    library, found = prepare({"book.txt": "\n".join(lines)}, tokens=kind)
    vocabulary = Vocabulary(Vocabulary.learned(found, library, print).files)
    encoded = vocabulary.encode(kind, lines)
    assert [vocabulary.decode(kind, ids) for ids in encoded] == lines
    assert (
        vocabulary.allowed(kind)[[*encoded[0], END]].all()
        and vocabulary.allowed(kind)[:4].sum() == 1
    )
    assert UNKNOWN in vocabulary.encode(kind, ["the ж"])[0]
    assert vocabulary.first_half(kind, "ж the the the").startswith("ж t")
    assert kind == "characters" or len(encoded[0]) < len(lines[0]) * 0.7


def test_a_vocabulary_keeps_the_commonest_words_and_subwords_need_room(prepare):
    library, found = prepare({"x.txt": "b a c\nc b c"}, tokens="words", vocab_size=2)
    vocabulary = Vocabulary.learned(found, library, print)
    assert vocabulary.decode("words", vocabulary.encode("words", ["a b c"])[0]) == "<unk> b c"
    library, found = prepare({"x.txt": "b a c\nc b c"}, tokens="subwords", vocab_size=2)
    with pytest.raises(orch.JobError, match=r"can't hold the characters. Use at least 5"):
        Vocabulary.learned(found, library, print)


@given(
    st.lists(st.integers(1, 300), min_size=1, max_size=200), st.integers(1, 2000), st.integers(0, 3)
)
def test_an_epoch_has_every_row_once_in_batches_within_the_tokens(lengths, tokens, epoch):
    lengths = np.array(lengths)
    batches = buckets.Batches(lengths, tokens, seed=1)
    numbers = range(epoch * batches.per_epoch, (epoch + 1) * batches.per_epoch)
    taken = [batches.rows(number) for number in numbers]
    assert sorted(np.concatenate(taken)) == list(range(len(lengths)))
    sizes = [(len(rows), buckets.padded(lengths[rows].max())) for rows in taken]
    assert all(rows * width <= tokens or rows == 1 for rows, width in sizes)
    assert sum((rows + 1) * width <= tokens for rows, width in sizes) <= 1  # one may be short
    assert (buckets.Batches(lengths, tokens, seed=1).rows(numbers[-1]) == taken[-1]).all()


def test_there_are_few_lengths_and_they_add_little():
    assert len({buckets.padded(length) for length in range(1, 257)}) == 48
    assert all(length <= buckets.padded(length) <= length * 9 / 8 for length in range(1, 70_000))


def test_errors_are_counted_against_the_nearest_reference():
    rows = [("live", "L IH V", "L AY V"), ("live", "L IH V", "L IH V"), ("cat", "K T S", "K AE T")]
    found = scores(rows, by_characters=False)
    assert (found["token_error_rate"], found["sequence_error_rate"], found["examples"]) == (
        2 / 6,
        0.5,
        2,
    )
    # 5 of 6 words, 3 of 5 pairs, 2 of 4 triples and 1 of 3 fours match, and the output is 1 short.
    bleu = scores([("x", "a b c d x f", "a b c d e f g")], by_characters=False)["bleu"]
    assert bleu == pytest.approx(100 * np.exp(1 - 7 / 6) * (5 / 6 * 3 / 5 * 2 / 4 * 1 / 3) ** 0.25)
    assert scores([("x", "spelt", "spelt")], by_characters=True)["bleu"] == pytest.approx(100)


def test_a_problem_with_no_source_takes_no_tokens_for_one():
    def job(tokens):
        problem = {"name": "lm", "train": {"text": ["a"]}, "target": "text", "tokens": tokens}
        return orch.Job(model="lstm", problems=[problem], train={"steps": 1})

    assert job({"target": "words"}).spec.problems[0].tokens.target == "words"
    with pytest.raises(orch.JobError, match=r"has no source.*tokens: words"):
        job({"source": "words"})
