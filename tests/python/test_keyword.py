"""A keyword model trains from WAV folders of synthetic voices, and LiteRT runs it on raw samples."""

import json
import subprocess
import wave

import numpy as np
from ai_edge_litert.interpreter import Interpreter


def read_clip(path):
    with wave.open(str(path)) as clip:
        return np.frombuffer(clip.readframes(clip.getnframes()), "<i2"), clip.getframerate()


def write_clip(path, samples):
    with wave.open(str(path), "wb") as clip:
        clip.setparams((1, 2, 16000, 0, "NONE", ""))
        clip.writeframes(samples.astype("<i2").tobytes())


def test_keywords_match_in_litert(trainer, repository, tmp_path):
    subprocess.run([repository / "datasets/make_keywords.sh", tmp_path / "words"], check=True)
    model = [repository / "configs/keywords.ini", "--set", "train_set.path=words"]
    done = json.loads(trainer("train", *model, "--json").splitlines()[-1])
    assert done["valid_accuracy"] >= 0.95
    trainer("export", *model, "--tflite")
    interpreter = Interpreter(model_path=str(tmp_path / "keywords.tflite"))
    interpreter.allocate_tensors()
    (sound,), (word,) = interpreter.get_input_details(), interpreter.get_output_details()

    folders = sorted((tmp_path / "words").iterdir())
    for index, folder in enumerate(folders):
        samples, rate = read_clip(folder / "en-us-m1-170.wav")
        times = np.arange(16000) * rate / 16000
        samples = np.interp(times, np.arange(len(samples)), samples, right=0).round()
        write_clip(tmp_path / "clip.wav", samples)
        predicted = json.loads(trainer("predict", *model, "clip.wav", "--json"))

        raw = (samples / 32768).astype(np.float32).reshape(sound["shape"])
        interpreter.set_tensor(sound["index"], raw)
        interpreter.invoke()
        probabilities = interpreter.get_tensor(word["index"]).ravel()
        np.testing.assert_allclose(probabilities, predicted["values"], atol=1e-4)
        assert (probabilities.argmax(), predicted["class"]) == (index, folder.name)


def test_log_mel_matches_numpy(trainer, tmp_path):
    (tmp_path / "model.ini").write_text("[Model]\n[mel]\ntype = log_mel\ninput_shape = 1:1:2000\n")
    sound = np.random.default_rng(0).uniform(-1, 1, 2000).astype(np.float32)
    sound.tofile(tmp_path / "sound.dat")
    trainer("predict", "model.ini", "sound.dat", "-o", "bands.dat")

    frames = np.lib.stride_tricks.sliding_window_view(sound, 400)[::160]
    power = np.abs(np.fft.rfft(frames * np.hanning(401)[:400])) ** 2
    mels = np.linspace(*(2595 * np.log10(1 + np.array([20, 8000]) / 700)), 42)
    peaks = 700 * (10 ** (mels / 2595) - 1)
    hertz = np.fft.rfftfreq(400, 1 / 16000)
    filters = np.array([np.interp(hertz, peaks[band : band + 3], [0, 1, 0]) for band in range(40)])
    expected = np.log(power @ filters.T + 1e-3)
    found = np.fromfile(tmp_path / "bands.dat", np.float32).reshape(expected.shape)
    np.testing.assert_allclose(found, expected, atol=1e-4)
