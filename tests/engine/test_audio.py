"""Recordings give the features and the rows of VITA's published code, however they were saved."""

import dataclasses
import io
import json
import os
import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from safetensors.torch import load_file

from support.recordings import film, numbered, recording, with_tracks
from support.voice import ORACLE, generated
from vergence import RequestError, SetupError
from vergence.checkpoint import Checkpoint
from vergence.families.vita_audio import audio_spec
from vergence.inputs.host_memory import StartAgain, unlimited
from vergence.inputs.media.jobs import AudioJob
from vergence.inputs.media.sources import MediaFile
from vergence.inputs.native import NativeProcessor
from vergence.models.encoders.audio import AudioEncoder, audio_table
from vergence.models.encoders.fbank import resample
from vergence.models.encoders.slices import finish
from vergence.models.loading import weights
from vergence_kernels.ops import select_ops


def process_audio(data, spec, dither=None):
    job = AudioJob(NativeProcessor(None, spec, 1, dither), MediaFile(data), unlimited())
    try:
        media = job.run()
    except StartAgain:
        media = job.run()
    assert media.plan.tokens == media.items[0].tokens
    assert job.media.plan.tokens <= media.plan.tokens or "cut off" in media.phrases[0]
    assert media.nbytes <= job.bytes_needed()[1]
    return media.items[0].features, media.phrases


TINY = ORACLE / "tiny" / "VITA-1.5"
SPEC = audio_spec(Checkpoint(str(TINY)), 64)
EXPECTED = load_file(ORACLE / "expected.safetensors")
QUESTION = (ORACLE / "inputs" / "question.wav").read_bytes()
SAMPLES = soundfile.read(io.BytesIO(QUESTION), dtype="float32")[0]
CLEAN = process_audio(QUESTION, SPEC, 1.0)[0]
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def audio_encoder(attention="sdpa", dtype=torch.float32):
    entries = json.loads((ORACLE / "tensors.json").read_text())
    stored = generated({name: entry for name, entry in entries.items() if "audio_encoder" in name})
    loaded = weights.load(audio_table(SPEC), lambda source: stored[source.name], dtype, DEVICE, lambda _: None)
    return AudioEncoder(SPEC, loaded, select_ops(DEVICE, dtype, attention, False))


@pytest.mark.parametrize(
    ("file", "name"), [("question.wav", "image_audio.fbank"), ("short_22050.wav", "extra.fbank_short_22050")]
)
def test_features_equal_the_published_codes(file, name):
    features, _ = process_audio((ORACLE / "inputs" / file).read_bytes(), SPEC, 0.0)
    assert features.dtype == np.float32
    assert np.abs(features - EXPECTED[name].numpy()).max() < 1e-2


@pytest.mark.parametrize("attention", ["sdpa", pytest.param("triton", marks=pytest.mark.slow)])
def test_rows_equal_the_published_codes(attention):
    stages = {}
    rows = finish(
        audio_encoder(attention).encode(torch.from_numpy(process_audio(QUESTION, SPEC, 0.0)[0]), stages.__setitem__)
    )
    assert list(stages) == ["audio_features", "audio.0", "audio.1"]
    assert (rows.cpu() - EXPECTED["image_audio.audio_embeds"]).abs().max() < 1e-3


def test_bfloat16_stays_near():
    rows, expected = (
        finish(audio_encoder(dtype=torch.bfloat16).encode(EXPECTED["image_audio.fbank"])),
        EXPECTED["image_audio.audio_embeds"],
    )
    assert (rows.cpu() - expected).norm() / expected.norm() < 0.03


def test_every_length_gives_the_tokens_promised():
    encoder = audio_encoder()
    for frames in [*range(7, 20), *range(255, 268)]:
        assert len(finish(encoder.encode(torch.from_numpy(CLEAN[:frames])))) == SPEC.tokens(frames)
    assert (SPEC.tokens(6), SPEC.most_seconds, SPEC.most_tokens) == (0, 200, 2499)


def test_dither_is_seeded_and_lifts_silence():
    silence = recording(np.zeros(16000))
    assert np.allclose(process_audio(silence, SPEC, 0.0)[0], -15.94, atol=0.01)
    dithered = process_audio(silence, dataclasses.replace(SPEC, dither=1.0), None)[0]
    assert 3 < dithered.mean() < 6
    assert np.array_equal(dithered, process_audio(silence, SPEC, 1.0)[0])


@pytest.mark.parametrize("rate", [8000, 11025, 44100, 44101, 48000, 192000])
def test_any_rate_keeps_a_tone(rate):
    def tone(rate):
        return np.sin(np.arange(rate) * (2 * np.pi * 440 / rate)).astype(np.float32)

    assert np.abs(resample(tone(rate), rate, 16000) - tone(16000))[50:-50].max() < 5e-3


@pytest.mark.parametrize(
    ("format", "codec"),
    [("WAV", "PCM_24"), ("WAV", "FLOAT"), ("FLAC", None), ("AIFF", None), ("ipod", "alac"), ("matroska", "flac")],
)
def test_lossless_files_give_the_same_features(format, codec):
    features, notices = process_audio(recording(SAMPLES, 16000, format, codec), SPEC, 1.0)
    assert np.array_equal(features, CLEAN)
    assert not notices


@pytest.mark.parametrize(
    ("format", "codec"), [("MP3", None), ("OGG", "VORBIS"), ("OGG", "OPUS"), ("ipod", "aac"), ("webm", "libopus")]
)
def test_lossy_files_give_nearly_the_same_features(format, codec):
    stereo = np.stack([resample(SAMPLES, 16000, 48000)] * 2, axis=1)
    features, notices = process_audio(recording(stereo, 48000, format, codec), SPEC, 1.0)
    assert 0 <= len(features) - len(CLEAN) <= 3  # codecs pad the end
    coding, late = (np.abs(other - CLEAN)[CLEAN > 15].mean() for other in (features[:356], np.roll(CLEAN, 1, 0)))
    assert coding < late / 2  # far nearer than the same sound 10 ms late
    assert notices == ["has several channels; the first was used.", "was resampled from 48,000 to 16,000 Hz."]


def test_the_first_channel_is_heard_unless_it_is_silent():
    for channels, which in (((SAMPLES, SAMPLES[::-1]), "first was"), ((0 * SAMPLES, SAMPLES), "second was")):
        features, notices = process_audio(recording(np.stack(channels, axis=1)), SPEC, 1.0)
        assert np.array_equal(features, CLEAN)
        assert which in notices[0]


@pytest.mark.parametrize(("format", "codec"), [("WAV", "FLOAT"), ("matroska", "pcm_f32le")])
def test_more_than_two_channels_are_mixed(format, codec):
    def features_of(**sounding):
        channels = np.zeros((len(SAMPLES), 6), np.float32)
        for name, samples in sounding.items():
            channels[:, ["left", "right", "centre", "bass", "back_left", "back_right"].index(name)] = samples
        features, notices = process_audio(recording(channels, 16000, format, codec), SPEC, 1.0)
        assert notices == ["has 6 channels; those with sound were mixed into one."]
        return features

    assert np.array_equal(features_of(centre=SAMPLES), CLEAN)
    assert np.array_equal(features_of(back_right=SAMPLES), CLEAN)
    both = process_audio(recording((SAMPLES + SAMPLES[::-1]) / 2, codec="FLOAT"), SPEC, 1.0)[0]
    assert np.array_equal(features_of(left=SAMPLES[::-1], centre=SAMPLES), both)


def test_the_default_sound_track_is_heard():
    assert np.array_equal(process_audio(with_tracks([SAMPLES[::-1], SAMPLES], default=1), SPEC, 1.0)[0], CLEAN)


@pytest.mark.parametrize("size", [0, 2**32 - 1])
def test_a_wav_whose_header_was_never_finished(size):
    file = bytearray(recording(SAMPLES))
    for at in (4, file.index(b"data") + 4):
        struct.pack_into("<I", file, at, size)
    assert np.array_equal(process_audio(bytes(file), SPEC, 1.0)[0], CLEAN)


def test_an_mp3_that_does_not_state_its_length_is_read_to_the_end():
    file = recording(np.concatenate((SAMPLES, np.zeros(160_000))), 16000, "MP3")
    assert len(process_audio(file[file.index(file[:2], 100) :], SPEC, 1.0)[0]) >= len(CLEAN) + 1000


def test_a_cut_off_file_is_used_with_a_notice():
    file = recording(SAMPLES, 16000, "FLAC")
    features, notices = process_audio(file[: len(file) // 2], SPEC, 1.0)
    assert np.array_equal(features[:100], CLEAN[:100])
    assert "cut off" in notices[0]


@pytest.mark.parametrize(("format", "codec"), [("WAV", None), ("MP3", None), ("ipod", "aac"), ("webm", "libopus")])
def test_audio_past_the_limit_is_refused_and_never_cut(format, codec):
    spec = dataclasses.replace(SPEC, positions=50)
    assert len(process_audio(recording(SAMPLES[:30_000], 16000, format, codec), spec)[0]) >= 186
    for samples in (33_000, len(SAMPLES)):
        with pytest.raises(RequestError, match="limit of 2 seconds"):
            process_audio(recording(SAMPLES[:samples], 16000, format, codec), spec)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: b"", "is empty"),
        (lambda: b"Not a sound at all. " * 99, "is not audio"),
        (lambda: b"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\nprivate.mp3\n", "is not audio"),
        (lambda: QUESTION[:20], "cut off"),
        (lambda: recording(np.zeros(0)), "no sound"),
        (lambda: recording(np.zeros(1359)), "at least 0.085 s"),
        (lambda: recording(np.full(8000, np.nan), codec="FLOAT"), "not finite"),
        (lambda: recording(np.zeros(8000), 2_000_000), "2,000,000 samples a second"),
        (lambda: film(numbered(3)), "no sound track"),
    ],
)
def test_refusals_name_the_cause(make, cause):
    with pytest.raises(RequestError, match=cause):
        process_audio(make(), SPEC)


def test_the_encoder_is_found_where_the_config_points(tmp_path):
    folder = shutil.copytree(TINY, tmp_path / "model", copy_function=shutil.copyfile)
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"mm_audio_encoder": str(tmp_path / "moved")}))
    next(folder.glob("audio-encoder*")).rename(tmp_path / "moved")
    assert audio_spec(Checkpoint(str(folder)), 64) == SPEC
    (tmp_path / "moved" / "train.yaml").unlink()
    with pytest.raises(SetupError, match=r"has no audio-encoder\*/train.yaml"):
        audio_spec(Checkpoint(str(folder)), 64)


def test_both_published_layouts_use_every_audio_tensor_once(tmp_path):
    if "VERGENCE_TEST_MODELS" not in os.environ:
        pytest.skip("VERGENCE_TEST_MODELS does not name the folder of published small files")
    published = Path(os.environ["VERGENCE_TEST_MODELS"]) / "vita-1.5" / "skeleton"
    shutil.copytree(published / "side_files", tmp_path / "plain")
    (tmp_path / "plain").chmod(0o755)
    shutil.copyfile(published / "reconstructed" / "config.json", tmp_path / "plain" / "config.json")
    spec, demo = (audio_spec(Checkpoint(str(f)), 3584) for f in (tmp_path / "plain", published / "demo_overlay"))
    assert spec == demo
    shapes = json.loads((published / "reconstructed" / "tensor_shapes.json").read_text())
    used = [(source.name, list(source.shape)) for sources in audio_table(spec).values() for source in sources]
    assert sorted(used) == sorted(pair for pair in shapes.items() if "audio_encoder" in pair[0])
