"""A stand-in for a model, with a known binding circuit, on which the studies' real edits act.

Head (1, 0) holds the described object's position ID at its words, (2, 1) the target's at the last token, and
(3, 2) asks for it in its query; the keys of layer 3 hold each object's. The answer is read from the edited IDs.
"""

import sys
from itertools import product

import torch

from vlmlens import Activations, Edit, Sweep, at
from vlmlens._model.generation import with_room
from vlmlens._model.identity import ModelIdentity
from vlmlens.binding import Circuit, Lab
from vlmlens.tasks import Scene, Treatment
from vlmlens.tasks._scenes import SHAPES

RETRIEVAL, SELECTION, FEATURE = (1, 0), (2, 1), (3, 2)


class Planted(Lab):
    def __init__(self, model, monkeypatch):
        super().__init__(model)
        self.scenes = {}
        for name, module in list(sys.modules.items()):
            if name.startswith(("vlmlens.binding", "vlmlens.tasks")):
                for function in ("collect", "generate_grid", "edit_grid", "evaluate"):
                    if hasattr(module, function):
                        monkeypatch.setattr(module, function, getattr(self, function))

    def code(self, item, scene):
        """A position ID: the object's place relative to the others, whatever their place in the picture."""
        offset = torch.tensor(item.centre) - torch.tensor([x.centre for x in scene.items]).mean(0)
        return torch.cat([offset / 100, torch.zeros(14)])

    def circuit(self):
        scores = {name: torch.zeros(1, 4, 4) for name in ("id_retrieval", "id_selection", "feature_retrieval")}
        for own, head in zip(scores.values(), (RETRIEVAL, SELECTION, FEATURE), strict=True):
            own[0][head] = 1
        identity = vars(ModelIdentity.of(self.model))
        return Circuit("circuit", "", "", "", identity, {}, {}, {}, [], {}, {}, [], scores)

    def prepare(self, scenes, text, prefill=None):
        inputs = super().prepare(scenes, text, prefill)
        self.scenes |= {row.pictures[0].key: scene for row, scene in zip(inputs.rows, scenes, strict=True)}
        return inputs

    def _scene(self, inputs):
        return self.scenes[inputs.rows[0].pictures[0].key]

    def _target(self, inputs):
        """The object that the unedited stand-in goes for. It always takes the reference for a relation's answer."""
        scene, text = self._scene(inputs), inputs.rows[0].text
        if "directly" in text:
            return next(item for item in scene.items if item.name in text)
        if "color of the" in text:
            return next(item for item in scene.items if f"the {item.shape}" in text)
        left = [item for item in scene.items if item.name not in text]
        if len({item.color for item in scene.items}) < len(scene.items):
            return scene.items[0]  # shared features leave it stuck on the first cell
        return left[0]

    def _state(self, inputs):
        scene, length = self._scene(inputs), inputs.shape[1]
        state = {name: torch.zeros(4, 1, length, 2 if name == "k" else 4, 16) for name in "zqk"}
        state["resid_pre"] = torch.ones(4, 1, length, 64)
        if scene.items and "Enumerate" not in inputs.rows[0].text:
            target = self._target(inputs)
            state["z"][2, 0, -1, 1] = state["q"][3, 0, -1, 2] = state["resid_pre"][1, 0, -1, :16] = self.code(
                target, scene
            )
            state["resid_pre"][3, 0, -1] = torch.eye(64)[sum(map(ord, target.color)) % 61] * 9
            for item in scene.items:
                state["k"][3, 0, inputs.select(at.box(*item.box))[0], 0] = self.code(item, scene)
                if item.name in inputs.rows[0].text:
                    words = at.text(item.name) | at.text(item.name)[-1].shift(1)
                    state["z"][1, 0, inputs.select(words)[0], 0] = self.code(item, scene)
                    state["resid_pre"][2, 0, inputs.select(words)[0], :16] = self.code(item, scene)
        state["z"][:, 0, :, :, -1] = 1  # what ablation removes
        return state

    def collect(self, model, inputs, sites, pool=False):
        if not isinstance(sites, list):
            return self.collect(model, inputs, [sites], pool)[0]
        found, identity = [[] for _ in sites], ModelIdentity.of(model)
        for row in inputs.chunks(1):
            state = self._state(row)
            for own, site in zip(found, sites, strict=True):
                values = state[site.activation][:, 0, site.select(row)[0]][None]
                own.append(
                    Activations(
                        values, site.activation, (0, 1, 2, 3), torch.tensor([values.shape[2]]), identity=identity
                    )
                )
        return [Activations.concatenate([x.pooled() if pool else x for x in own]) for own in found]

    def _edited(self, inputs, edit, *, generated=False):
        """With `generated`, the first token that it writes stands in the last token's place."""
        state = {name: torch.cat([x, x[:, :, -1:]], dim=2) for name, x in self._state(inputs).items()}
        for change in edit._fetched(self.model)._compile(self.model, with_room(self.model, inputs, 2)):
            activation, layer = change.hook_name[-1], int(change.hook_name.split(".")[1])
            state[activation][layer] = change.apply(state[activation][layer], slice(None))
        columns = [*range(inputs.shape[1] - 1), -1 if generated else -2]
        return {name: x[:, :, columns] for name, x in state.items()}

    def _wanted(self, state, clean):
        retrieved = (state["z"] - clean["z"])[1, 0, :-1, 0].sum(0) / 3
        return state["z"][2, 0, -1, 1] + (state["q"] - clean["q"])[3, 0, -1, 2] - retrieved

    def _logits(self, inputs, edit, **step):
        """One for each object."""
        scene, state = self._scene(inputs), self._edited(inputs, edit, **step)
        keys = torch.stack([state["k"][3, 0, inputs.select(at.box(*item.box))[0], 0].mean(0) for item in scene.items])
        return keys @ self._wanted(state, self._state(inputs))

    def _says(self, inputs, edit):
        scene = self._scene(inputs)
        if "Enumerate" in inputs.rows[0].text:
            return f"Answer: {len(scene.items) * bool(self._edited(inputs, edit)['z'][1, 0, :, 0].any())}"
        return " " + scene.items[int(self._logits(inputs, edit).argmax())].name if scene.items else " white page"

    def _leads(self, inputs, edit, metric):
        """Of the metric's word over its rival or, for a margin, over the other of two objects."""
        if "Enumerate" in inputs.rows[0].text:
            says = (self._says(row, edit) for row in inputs.chunks(1))
            return -torch.tensor(
                [
                    0.1 * n + 5 * (text != f"Answer: {count}")
                    for n, (text, count) in enumerate(zip(says, metric.answer, strict=True))
                ]
            )
        leads = []
        for number, row in enumerate(inputs.chunks(1)):
            words = (item.shape if metric.answer[number] in SHAPES else item.color for item in self._scene(row).items)
            logits = dict(zip(words, self._logits(row, edit), strict=True))
            ours = logits.pop(metric.answer[number])
            leads.append(ours - (logits[metric.other[number]] if hasattr(metric, "other") else max(logits.values())))
        return torch.stack(leads)

    def generate_grid(self, model, inputs, edits, **options):
        return {label: [self._says(row, edit) for row in inputs.chunks(1)] for label, edit in edits.items()}

    def answers(self, inputs, edits=None, **options):
        return self.generate_grid(self.model, inputs, {Treatment.NONE: Edit(), **(edits or {})})

    def evaluate(self, model, inputs, metric):
        return self._leads(inputs, Edit(), metric)

    def edit_grid(self, model, inputs, edits, *, metric, axes=None):
        baseline = self.evaluate(model, inputs, metric)
        grid = [list(dict.fromkeys(axis)) for axis in zip(*edits, strict=True)] if axes else [list(edits)]
        labels = product(*grid) if axes else edits
        scores = torch.stack([self._leads(inputs, edits[label], metric) - baseline for label in labels], dim=1)
        return Sweep(scores.view(-1, *map(len, grid)), {}, baseline, "", identity=ModelIdentity.of(model))


class PlantedAbsolute(Planted):
    """Its IDs are places in the picture."""

    def code(self, item, scene):
        x, y = (torch.tensor(item.centre) - scene.size / 2) / 100
        return torch.cat([torch.stack([x, y, 4 - x * x - y * y]) / 2, torch.zeros(13)])

    def _logits(self, inputs, edit):
        scene = self._scene(inputs)
        wanted = self._edited(inputs, edit)["z"][2, 0, -1, 1]
        return -(torch.stack([self.code(item, scene) for item in scene.items]) - wanted).norm(dim=1)


class PlantedJointly(Planted):
    """A second head shares the selection, and neither turns the answer without the other."""

    def _state(self, inputs):
        state = super()._state(inputs)
        state["z"][1, 0, -1, 3] = state["z"][2, 0, -1, 1]
        return state

    def _wanted(self, state, clean):
        return state["z"][2, 0, -1, 1] + state["z"][1, 0, -1, 3] + 0.5 * clean["z"][2, 0, -1, 1]


class PlantedShapeErrors(Planted):
    """It always has the colour right, and looks up the shape by the ID that it holds one token later."""

    def _says(self, inputs, edit):
        items = self._scene(inputs).items
        if not items:
            return " white page"
        missing = next(item for item in items if item.name not in inputs.rows[0].text)
        return f" {missing.color} {items[int(self._logits(inputs, edit, generated=True).argmax())].shape}"


class PlantedDefault(Planted):
    """It leans to the right by one logit, and has no ID to go by when the object named is absent."""

    def _logits(self, inputs, edit):
        is_present = any(item.name in inputs.rows[0].text for item in self._scene(inputs).items)
        return super()._logits(inputs, edit) * is_present + torch.tensor([0.0, 1.0])


class PlantedListing(Planted):
    """Lists a photograph's objects by a counter in the selection head; some photographs defeat it."""

    def _state(self, inputs):
        state = {"z": torch.zeros(4, 1, inputs.shape[1], 4, 16)}
        state["z"][2, 0, -1, 1, int("2. a" in inputs.rows[0].text)] = 1
        return state

    def _says(self, inputs, edit):
        scene, z = self._scene(inputs), self._state(inputs)["z"]
        for change in edit._fetched(self.model)._compile(self.model, inputs):
            layer = int(change.hook_name.split(".")[1])
            z[layer] = change.apply(z[layer], slice(None))
        if isinstance(scene, Scene) or scene.path.stem == "0":
            return "."
        first = z[2, 0, -1, 1, 0] > 0.9 and z[2, 0, -1, 1, 1] < 0.1
        return " black cat sitting on a mat" if first or scene.path.stem == "1" else " dog, 3."


class PlantedFragile(Planted):
    """Any change to its selection head makes it repeat the first object that was named, wherever that is."""

    def _logits(self, inputs, edit):
        scene, text = self._scene(inputs), inputs.rows[0].text
        harm = (self._edited(inputs, edit)["z"] - self._state(inputs)["z"])[2, 0, -1, 1].norm()
        first = min((item for item in scene.items if item.name in text), key=lambda item: text.index(item.name))
        return torch.tensor([9.0 * harm * (item == first) + (item.name not in text) for item in scene.items])


class PlantedUnable(Planted):
    def _says(self, inputs, edit):
        return " white page"
