//! The output of one cell.

use std::time::{Duration, Instant};

use futures_util::{Stream, stream};
use sandfork_api::{CodeEvent, CodeOutput, Result};

use super::Line;

/// For each of the two streams of a reply, and for its results together.
const MAX_OUTPUT: usize = 32 << 20;
/// What a result or one form of it counts for, however short it is.
const OVERHEAD: usize = 128;

/// Dropping it interrupts the cell.
pub struct Cell {
    line: Line,
    /// The guest enforces the timeout itself. This is how much longer the host will wait for it.
    patience: Duration,
}

impl Cell {
    pub(super) fn new(line: Line, patience: Duration) -> Self {
        Self { line, patience }
    }

    async fn next(&mut self) -> Result<CodeEvent> {
        (!self.patience.is_zero())
            .ok_or_else(|| self.line.broken("it did not end the cell at its timeout"))?;
        let began = Instant::now();
        let event = self.line.read(self.patience).await;
        self.patience = self.patience.saturating_sub(began.elapsed());
        event
    }

    /// Loses nothing: a slow reader slows the cell.
    pub fn into_stream(self) -> impl Stream<Item = Result<CodeEvent>> + Send + 'static {
        stream::try_unfold(Some(self), |cell| async move {
            let Some(mut cell) = cell else { return Ok(None) };
            let event = cell.next().await?;
            let more = !matches!(event, CodeEvent::End(_));
            Ok(Some((event, more.then_some(cell))))
        })
    }

    pub(super) async fn collect(mut self) -> Result<CodeOutput> {
        let (mut output, mut room_for_results) = (CodeOutput::default(), MAX_OUTPUT);
        loop {
            let mut append = |stream: &mut String, text: String| {
                let fits = text.floor_char_boundary(MAX_OUTPUT - stream.len());
                stream.push_str(&text[..fits]);
                output.truncated |= fits < text.len();
            };
            match self.next().await? {
                CodeEvent::Stdout { text } => append(&mut output.stdout, text),
                CodeEvent::Stderr { text } => append(&mut output.stderr, text),
                CodeEvent::Result(result) => {
                    let forms = result.data.iter().map(|(kind, form)| kind.len() + form.len() + OVERHEAD);
                    match room_for_results.checked_sub(forms.sum::<usize>() + OVERHEAD) {
                        Some(room) => room_for_results = room,
                        None => {
                            output.truncated = true;
                            continue;
                        }
                    }
                    output.results.push(result);
                }
                CodeEvent::Exception(exception) => output.exception = Some(exception),
                CodeEvent::End(end) => return Ok(CodeOutput { end, ..output }),
            }
        }
    }
}
