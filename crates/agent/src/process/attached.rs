//! A process that belongs to one call: no output is lost, and a slow host slows the process.

use std::cell::Cell;

use bytes::Bytes;
use rustix::process::Signal;
use sandfork_protocol::{Call, CallError, Channel, Exit, ProcessId, Reply, Spawn};

use super::Processes;

pub async fn exec(
    processes: &Processes,
    call: Call,
    id: ProcessId,
    spawn: Spawn,
    output_limit: Option<u64>,
    kill_on_close: bool,
) -> Result<(), CallError> {
    let Call { sender, mut receiver } = call;
    let (process, mut input) = match processes.spawn(id, &spawn, None) {
        Ok(started) => started,
        Err(failure) => return sender.send_message(&Reply::<Exit>::Err(failure)).await,
    };
    let tree = process.tree.clone();
    let allowances = [(); 2].map(|()| Cell::new(output_limit.unwrap_or(u64::MAX)));
    // With the host gone, as in a fork, sends fail at once and the output is discarded.
    let running = process.run(async |channel: Channel, mut data: Bytes| {
        let allowance = &allowances[channel as usize];
        data.truncate(allowance.get().try_into().unwrap_or(usize::MAX));
        allowance.update(|left| left - data.len() as u64);
        if !data.is_empty() {
            let _ = sender.send_data(channel, data).await;
        }
    });
    let feeding = async {
        while let Ok(Some(data)) = receiver.data().await {
            if let Some(pipe) = &input
                && pipe.write(&data).await.is_err()
            {
                input = None;
            }
        }
        input = None;
    };
    let watching = async {
        if sender.gone().await == CallError::Closed && kill_on_close {
            tree.signal(Signal::KILL);
        }
    };
    let beside = async {
        tokio::join!(biased; watching, feeding);
        std::future::pending().await
    };
    let (exit, remains) = tokio::select! { biased; ended = running => ended, never = beside => never };
    let sent = sender.send_message(&exit).await;
    drop((sender, receiver, input, tree));
    remains.drain().await;
    sent
}
