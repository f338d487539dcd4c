//! The local terminal, while a sandbox's shell has it.

use std::io::{self, IsTerminal, Write};

use rustix::termios::{OptionalActions, Termios, tcgetattr, tcgetwinsize, tcsetattr};

const ENTER_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049l";
/// Plain text, a visible cursor, ordinary keys, no scrolling region, and no reports of mouse, focus or paste.
const USUAL_MODES: &[u8] =
    b"\x1b[0m\x1b[?25h\x1b[?1l\x1b>\x1b7\x1b[r\x1b8\x1b[?1000l\x1b[?1002l\x1b[?1003l\x1b[?1004l\x1b[?1006l\x1b[?2004l";

/// Columns and rows.
pub fn size() -> Option<(u16, u16)> {
    let size = tcgetwinsize(io::stdout()).or_else(|_| tcgetwinsize(io::stdin())).ok()?;
    (size.ws_col > 0 && size.ws_row > 0).then_some((size.ws_col, size.ws_row))
}

/// Raw mode. Dropping it also undoes what a full-screen program that was cut off has left.
pub struct RawMode {
    /// `None` when the input is not a terminal.
    saved: Option<Termios>,
    alternate_screen: bool,
    /// The end of the output so far, since a sequence may span two pieces.
    tail: Vec<u8>,
}

impl RawMode {
    pub fn enter() -> io::Result<Self> {
        let saved = tcgetattr(io::stdin()).ok();
        if let Some(mut raw) = saved.clone() {
            raw.make_raw();
            tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        }
        Ok(Self { saved, alternate_screen: false, tail: Vec::new() })
    }

    /// Leaving the alternate screen moves the cursor, so it must be known whether `output` has entered it.
    pub fn observe(&mut self, output: &[u8]) {
        self.tail.extend_from_slice(output);
        let switches = [ENTER_ALTERNATE_SCREEN, LEAVE_ALTERNATE_SCREEN];
        if let Some(last) = self.tail.windows(switches[0].len()).rfind(|window| switches.contains(window)) {
            self.alternate_screen = last == ENTER_ALTERNATE_SCREEN;
        }
        self.tail.drain(..self.tail.len().saturating_sub(switches[0].len()));
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        if let Some(saved) = &self.saved {
            let _ = tcsetattr(io::stdin(), OptionalActions::Now, saved);
        }
        let mut stdout = io::stdout();
        if stdout.is_terminal() {
            let leave = if self.alternate_screen { LEAVE_ALTERNATE_SCREEN } else { b"" };
            let _ = stdout.write_all(&[leave, USUAL_MODES].concat()).and_then(|()| stdout.flush());
        }
    }
}
