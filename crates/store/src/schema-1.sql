-- One instant of a machine. `path` names its manifest; `layer` is that file's length and checksum, as JSON.
CREATE TABLE captures (path TEXT PRIMARY KEY, layer TEXT NOT NULL) WITHOUT ROWID;

-- Every file that a capture needs.
CREATE TABLE pins (
    capture TEXT NOT NULL REFERENCES captures ON DELETE CASCADE,
    path TEXT NOT NULL,
    PRIMARY KEY (capture, path)
) WITHOUT ROWID;
CREATE INDEX pins_by_path ON pins (path);

-- Every sandbox there ever was. One that has not ended has a capture: what it runs from, or sleeps as.
CREATE TABLE sandboxes (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    capture TEXT REFERENCES captures,
    record TEXT NOT NULL
);
CREATE INDEX live_sandboxes ON sandboxes (capture) WHERE capture IS NOT NULL;

CREATE TABLE snapshots (
    position INTEGER PRIMARY KEY,
    id TEXT NOT NULL UNIQUE,
    capture TEXT NOT NULL REFERENCES captures,
    record TEXT NOT NULL
);
CREATE INDEX snapshots_by_capture ON snapshots (capture);
CREATE INDEX snapshots_by_source ON snapshots (record ->> 'source_sandbox_id');
CREATE INDEX snapshots_by_parent ON snapshots (record ->> 'parent_snapshot_id');
CREATE INDEX snapshots_by_image ON snapshots (record ->> '$.settings.image_id');
CREATE INDEX snapshots_with_drives ON snapshots (position) WHERE record ->> '$.settings.drives' != '[]';

CREATE TABLE drives (position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL);

-- Only a warm image has a capture.
CREATE TABLE images (id TEXT PRIMARY KEY, capture TEXT REFERENCES captures, record TEXT NOT NULL);

CREATE TABLE pools (position INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record TEXT NOT NULL);

-- The first answer to each Idempotency-Key.
CREATE TABLE answers (key TEXT PRIMARY KEY, request TEXT NOT NULL, answer TEXT NOT NULL, at INTEGER NOT NULL);
CREATE INDEX answers_by_age ON answers (at);
