"""Golden vectors from BlockLSTM, the v1 LSTMCell and the legacy CuDNN layers' weight format.

Runs on CPU. Needs tensorflow-cpu and the matching tf_keras.
"""

import os

os.environ["TF_USE_LEGACY_KERAS"] = "1"  # tf.compat.v1.nn.rnn_cell lives in tf_keras

import numpy as np
import tensorflow as tf
import tf_keras
from golden_common import Case, numbered, parse_args
from tf_keras.src.layers.rnn.cudnn_gru import CuDNNGRU
from tf_keras.src.layers.rnn.cudnn_lstm import CuDNNLSTM
from tf_keras.src.saving.legacy.hdf5_format import preprocess_weights_for_loading

v1 = tf.compat.v1
VERSIONS = {
    "framework": "tensorflow",
    "version": tf.__version__,
    "tf_keras_version": tf_keras.__version__,
}


def evaluate(case, leaves, outputs, variables=()):
    """Run the default graph: inputs, outputs, random output gradients and their results."""
    heads = {"d" + key: tf.constant(case.draw(*out.shape)) for key, out in outputs.items()}
    grads = tf.gradients(list(outputs.values()), list(leaves.values()), list(heads.values()))
    fetches = {**leaves, **outputs, **heads, **{"d" + k: g for k, g in zip(leaves, grads)}}
    with v1.Session() as session:
        for variable, value in variables:
            session.run(variable.assign(value))
        return session.run(fetches)


def block_lstm(args, clip):
    """BlockLSTMV2 is left out: in TensorFlow 2.22 its registered gradient is wrong."""
    case = Case("tf_blocklstm" + "_clip" * bool(clip), args.seed, "float32")
    T, B, I, H = case.T, case.B, case.I, case.H  # noqa: E741
    leaves = {
        "x": case.draw(T, B, I, bound=1.5),
        "h0": case.draw(1, B, H),
        "c0": case.draw(1, B, H),
        "w0": case.draw(I + H, 4 * H, bound=0.6),
        "w1": case.draw(4 * H, bound=0.6),
    }
    leaves = {key: tf.constant(value) for key, value in leaves.items()}
    unused = tf.zeros([H])
    result = tf.raw_ops.BlockLSTM(
        seq_len_max=tf.constant(T, tf.int64),
        x=leaves["x"],
        cs_prev=leaves["c0"][0],
        h_prev=leaves["h0"][0],
        w=leaves["w0"],
        b=leaves["w1"],
        wci=unused,
        wcf=unused,
        wco=unused,
        cell_clip=clip or -1.0,
        forget_bias=1.0,
    )
    outputs = {"y": result.h, "hn": result.h[-1:], "cn": result.cs[-1:]}
    case.save(
        args.out_dir,
        evaluate(case, leaves, outputs),
        layout="tf_fused",
        layer="BlockLSTM",
        mode="lstm",
        time_major=True,
        gate_order="icfo",
        forget_bias=1.0,
        cell_clip=clip,
        clip_gradient="pass_through" if clip else None,
        **VERSIONS,
    )


def lstm_cell(args, layers, dirs, project, clip, masked):
    name = f"tf_lstmcell_l{layers}_{'bi' if dirs == 2 else 'uni'}"
    name += "_proj" * project + "_clip" * bool(clip) + "_masked" * masked
    case = Case(name, args.seed, "float64", max_hidden=7 if layers == 1 else 5, min_hidden=5)
    proj = case.H - 2 if project else 0
    leaves = {
        "x": tf.constant(case.draw(case.T, case.B, case.I, bound=1.5)),
        "h0": tf.constant(case.draw(layers * dirs, case.B, proj or case.H)),
        "c0": tf.constant(case.draw(layers * dirs, case.B, case.H)),
    }
    lengths = case.lengths() if masked else None

    y, finals, weights = leaves["x"], [], []
    for layer in range(layers):
        cells = [
            v1.nn.rnn_cell.LSTMCell(case.H, cell_clip=clip, num_proj=proj or None, forget_bias=1.0)
            for _ in range(dirs)
        ]
        initial = [
            v1.nn.rnn_cell.LSTMStateTuple(leaves["c0"][i], leaves["h0"][i])
            for i in range(layer * dirs, (layer + 1) * dirs)
        ]
        common = {"time_major": True, "scope": f"layer{layer}"}
        if dirs == 2:
            both, final = v1.nn.bidirectional_dynamic_rnn(*cells, y, lengths, *initial, **common)
            y = tf.concat(both, axis=2)
            finals.extend(final)
        else:
            y, final = v1.nn.dynamic_rnn(cells[0], y, lengths, initial[0], **common)
            finals.append(final)
        weights.extend(w for cell in cells for w in cell.weights)

    leaves.update({f"w{i}": w for i, w in enumerate(weights)})
    outputs = {
        "y": tf.ensure_shape(y, (case.T, case.B, dirs * (proj or case.H))),
        "hn": tf.ensure_shape(tf.stack([s.h for s in finals]), leaves["h0"].shape),
        "cn": tf.ensure_shape(tf.stack([s.c for s in finals]), leaves["c0"].shape),
    }
    arrays = evaluate(case, leaves, outputs, [(w, case.draw(*w.shape, bound=0.6)) for w in weights])
    if masked:
        arrays["lengths"] = lengths
    case.save(
        args.out_dir,
        arrays,
        layout="tf_fused",
        layer="LSTMCell",
        mode="lstm",
        num_layers=layers,
        bidirectional=dirs == 2,
        proj_size=proj,
        time_major=True,
        gate_order="icfo",
        forget_bias=1.0,
        cell_clip=clip,
        clip_gradient="zeroed" if clip else None,
        **VERSIONS,
    )


def legacy_cudnn(args, mode):
    """Weights of a CuDNNLSTM/CuDNNGRU layer, run through the CPU layer that tf_keras loads them in.

    The cuDNN op is put in the graph but never run; only its `params` input is evaluated.
    """
    case = Case(f"tf_cudnn{mode}_weights", args.seed, "float32")
    states = ("h", "c") if mode == "lstm" else ("h",)
    arrays = {"x": case.draw(case.B, case.T, case.I, bound=1.5)}
    arrays.update({s + "0": case.draw(1, case.B, case.H) for s in states})
    x = tf.constant(arrays["x"])
    initial = [tf.constant(arrays[s + "0"][0]) for s in states]
    returns = {"return_sequences": True, "return_state": True}

    legacy = (CuDNNLSTM if mode == "lstm" else CuDNNGRU)(case.H, **returns)
    legacy(x, initial_state=initial)
    (op,) = [op for op in x.graph.get_operations() if op.type.startswith("CudnnRNN")]
    plain = getattr(tf_keras.layers, mode.upper())(case.H, unroll=True, **returns)
    y, *final = plain(x, initial_state=initial)

    weights = [case.draw(*w.shape, bound=0.6) for w in legacy.weights]
    converted = preprocess_weights_for_loading(plain, weights)
    config = v1.ConfigProto(graph_options=v1.GraphOptions(place_pruned_graph=True))
    with v1.Session(config=config) as session:
        for variable, value in zip(legacy.weights + plain.weights, weights + converted):
            session.run(variable.assign(value))
        arrays["params"], arrays["y"], final = session.run([op.inputs[3], y, final])
    arrays.update({s + "n": np.stack([value]) for s, value in zip(states, final)})
    arrays.update(numbered("w", weights))
    case.save(
        args.out_dir,
        arrays,
        layout="keras_cudnn",
        layer=type(legacy).__name__,
        mode=mode,
        time_major=False,
        **VERSIONS,
    )


def main():
    args = parse_args(__doc__)
    jobs = [
        (block_lstm, None),
        (block_lstm, 0.375),
        # layers, directions, projection, cell clip, sequence lengths
        (lstm_cell, 1, 1, False, 0.375, False),
        (lstm_cell, 1, 1, True, None, False),
        (lstm_cell, 1, 1, True, 0.375, True),
        (lstm_cell, 2, 2, False, None, True),
        (lstm_cell, 2, 2, True, None, True),
        (lstm_cell, 2, 2, True, 0.375, True),
        (legacy_cudnn, "lstm"),
        (legacy_cudnn, "gru"),
    ]
    for generate, *options in jobs:
        with tf.Graph().as_default():
            generate(args, *options)


if __name__ == "__main__":
    main()
