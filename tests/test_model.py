"""Random orders of every lifecycle call on real guests, checked against a model."""

import random
from dataclasses import dataclass, field, replace

SEED = 1
STEPS = 50
MOST_SANDBOXES = 4
PATHS = [f"{place}/model-{name}" for place in ("/root", "/dev/shm") for name in "abc"]


@dataclass(frozen=True)
class Content:
    """What a sandbox or snapshot should hold."""

    count: int = 0
    files: dict[str, str] = field(default_factory=dict)


class Model:
    def __init__(self, daemon, seed):
        self.daemon, self.api, self.random = daemon, daemon.api, random.Random(seed)
        self.live, self.held, self.retired = {}, {}, {}
        self.tried, self.untried = set(), set()

    def step(self):
        room = len(self.live) < MOST_SANDBOXES
        possible = {
            self.create: not self.live or (room and self.random.random() < 0.3),
            self.write: self.live,
            self.count: self.live,
            self.checkpoint: self.live,
            self.stop: self.live,
            self.suspend: self.live,
            self.destroy: len(self.live) > 1,
            self.fork_live: self.live and room,
            self.fork_held: self.held and room,
            self.resume: self.held and room,
            self.restore: self.retired and room,
            self.rollback: self.live and self.held,
            self.delete: self.held or self.retired,
            self.restart: self.random.random() < 0.3,
        }
        actions = [action for action, allowed in possible.items() if allowed]
        weights = [3 if action == self.write or action not in self.tried else 1 for action in actions]
        [action] = self.random.choices(actions, weights)
        self.tried.add(action)
        self.untried = possible.keys() - self.tried
        print(action.__name__)
        action()
        listed = self.api.sandboxes(), self.api.snapshots(), self.api.checkpoints()
        assert list(map(set, listed)) == list(map(set, (self.live, self.held, self.retired)))

    def pick(self, shelf):
        return self.random.choice(list(shelf))

    def pick_box(self):
        return self.api.box(self.pick(self.live))

    def check(self, box):
        script = "echo 3 >/proc/sys/vm/drop_caches; grep -sH . /root/model-* /dev/shm/model-*; true"
        files = dict(line.split(":") for line in box.sh(script).splitlines())
        assert Content(box.count(), files) == self.live[box.id]

    def started(self, box, content):
        self.live[box.id] = content
        self.check(box)

    def create(self):
        self.live[self.api.create().start_counter().id] = Content()

    def write(self):
        box, path, text = self.pick_box(), self.random.choice(PATHS), self.random.randbytes(3000).hex()
        box.write(path, text.encode())
        if self.random.random() < 0.5:
            box.sh("sync")
        self.live[box.id] = replace(self.live[box.id], files=self.live[box.id].files | {path: text})

    def count(self):
        box, step = self.pick_box(), self.random.randrange(1, 1000)
        self.live[box.id] = replace(self.live[box.id], count=self.live[box.id].count + step)
        assert box.count(step) == self.live[box.id].count

    def checkpoint(self):
        box = self.pick_box()
        self.held[box.checkpoint()] = self.live[box.id]

    def stop(self):
        box = self.pick_box()
        self.held[box.snapshot()] = self.live.pop(box.id)

    def suspend(self):
        self.pick_box().call("suspend")

    def destroy(self):
        box = self.pick_box()
        self.check(box)
        box.destroy()
        del self.live[box.id]

    def fork_live(self):
        box = self.pick_box()
        forks = box.call("fork", count=self.random.randint(1, 2), keep_snapshot=True)
        self.held[forks["snapshot_id"]] = self.live[box.id]
        for child in forks["ids"]:
            self.started(self.api.box(child), self.live[box.id])

    def fork_held(self):
        snapshot = self.pick(self.held)
        self.started(self.api.fork(snapshot), self.held[snapshot])

    def resume(self):
        snapshot, retain = self.pick(self.held), self.random.random() < 0.5
        if retain:
            self.retired[snapshot] = self.held[snapshot]
        self.started(self.api.resume(snapshot, retain_history=retain), self.held.pop(snapshot))

    def restore(self):
        snapshot = self.pick(self.retired)
        self.started(self.api.restore(snapshot), self.retired[snapshot])

    def rollback(self):
        box, snapshot = self.pick_box(), self.pick(self.held)
        box.call("rollback", snapshot_id=snapshot)
        self.started(box, self.held[snapshot])

    def delete(self):
        snapshot = self.pick(self.held | self.retired)
        shelf, route = (
            (self.held, "/snapshots") if snapshot in self.held else (self.retired, "/snapshots/history")
        )
        self.api.call("DELETE", f"{route}/{snapshot}")
        del shelf[snapshot]

    def restart(self):
        self.random.choice([self.daemon.kill, self.daemon.terminate])()
        self.daemon.start()


def test_sandboxes_and_snapshots_match_the_model(daemon):
    api = daemon.start()
    model = Model(daemon, SEED)
    for _ in range(STEPS):
        model.step()
    assert not model.untried
    while model.live:
        model.destroy()
    for start, shelf in ((api.fork, model.held), (api.restore, model.retired)):
        for snapshot, content in shelf.items():
            box = start(snapshot)
            model.started(box, content)
            box.destroy()
    daemon.assert_nothing_leaks()
