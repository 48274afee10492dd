"""What `make gpu` times. It needs no download, and no library but transformers."""

from tests.benchmarks.measuring import Timing, agree, memory_growth, race, show, timed
from tests.benchmarks.peers import Peers
from tests.benchmarks.subjects import SCENES, wide
from tests.benchmarks.sweep import swept
from tests.plain import STEM, TEXT
from vlmlens import HookedVLM, binding

N_STAGES = 3  # the paper's search makes so many sweeps in each trial
N_TOKENS = 64


def gpu(device):
    """A head sweep, the paper's search and generation, at Qwen2-VL-7B's shape or on a CPU a narrow one"""
    plain = wide(device, is_narrow=device == "cpu")
    model, peers = HookedVLM.from_hf(plain.hf, plain.processor), Peers(plain, SCENES)
    base, source = (model.encode(model.prepare(TEXT, scene, prefill=STEM)) for scene in SCENES)
    print(f"  {model}; prompts of {base.shape[1]} tokens. Memory is the peak beyond the weights")

    times, results = side_by_side("A sweep", lambda: swept(model, base, source)[0], peers.expert, device)
    print("    Each score", agree("expert transformers", results["transformers"], results["vlmlens"], model.dtype))

    trials = 2 if device == "cpu" else 50
    with memory_growth(device) as peak:
        search = Timing.of([timed(lambda: binding.circuit(model, trials=trials))[0]])
    show(f"The search, {trials} trials and its tests: vlmlens", search, note=f"{peak[0] / 2**30:.2f} GiB")
    scaled = Timing.of([N_STAGES * trials * times["transformers"].median])
    show("Its sweeps alone, scaled from one: transformers", scaled, search)

    story, text = model.prepare(TEXT), plain.encode(text=TEXT, prefill=None).to(device)
    (written,) = model.generate_with_cache(story, max_new_tokens=N_TOKENS, names_filter="hook_embed")[1].inputs.rows
    count = len(written) - story.shape[1] + 1  # random weights may end the turn early
    side_by_side(
        f"Generating {count} tokens",
        lambda: model.generate(story, max_new_tokens=count),
        lambda: plain.hf.generate(**text, max_new_tokens=count, min_new_tokens=count, do_sample=False),
        device,
    )


def side_by_side(title, ours, theirs, device):
    methods = {"vlmlens": ours, "transformers": theirs}
    times, results = race(methods, 3)
    for name, work in methods.items():
        with memory_growth(device) as peak:
            work()
        show(f"{title}: {name}", times[name], None if work is ours else times["vlmlens"], f"{peak[0] / 2**30:.2f} GiB")
    return times, results
