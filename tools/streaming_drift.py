"""Runs a streaming ONNX model and its artifact on a clip, each on the state that it left itself.

npucc compile dtln_2.onnx --preprocess rate=16000 --calibration SPEECH/calibration -o m.nxq
python tools/streaming_drift.py dtln_2.onnx m.nxq SPEECH/evaluation/*.wav

The model takes a frame and its state, and returns the same. The reference is ONNX Runtime.
"""

from __future__ import annotations

import argparse
from pathlib import Path

import numpy as np
import onnxruntime
import torch

import npucc
from npucc.data.sound import read_sound


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("artifact", type=Path)
    parser.add_argument("clips", type=Path, nargs="+")
    parser.add_argument("--frames", type=int, default=200)
    parser.add_argument("--hop", type=int, default=128)
    arguments = parser.parse_args()

    session, artifact = (
        onnxruntime.InferenceSession(arguments.model),
        npucc.load(arguments.artifact),
    )
    frame, *state = inputs = session.get_inputs()
    print(f"{artifact.report.summary.npu_mac_share:.1%} of the MACs on the NPU")
    for clip in arguments.clips:
        frames = torch.from_numpy(read_sound(clip).wave).unfold(0, frame.shape[-1], arguments.hop)
        theirs = [np.zeros(each.shape, np.float32) for each in state]
        ours, actual, expected = [*map(torch.from_numpy, theirs)], [], []
        for x in frames[: arguments.frames].reshape(-1, *frame.shape):
            feed = dict(zip((each.name for each in inputs), [x.numpy(), *theirs], strict=True))
            wanted, *theirs = session.run(None, feed)
            y, *ours = artifact(x, *ours).values()
            actual.append(y.numpy())
            expected.append(wanted)
        error = np.linalg.norm(np.subtract(actual, expected)) / np.linalg.norm(expected)
        print(f"{clip.name}: {len(actual)} simulated frames are off by {error:.1%}")


if __name__ == "__main__":
    main()
