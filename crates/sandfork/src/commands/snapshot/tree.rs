//! Draws the lineage of snapshots and sandboxes.

use std::collections::{HashMap, HashSet};

use anyhow::Result;
use indicatif::HumanBytes;
use sandfork_api::SnapshotFilter;
use sandfork_client::Client;

use crate::output;

struct Node {
    id: String,
    parent: Option<String>,
    label: String,
}

pub async fn show(client: &Client) -> Result<()> {
    let all = SnapshotFilter::default();
    let (mut snapshots, history, mut sandboxes) =
        tokio::try_join!(client.snapshots(&all), client.snapshot_history(&all), client.sandboxes(&[]))?;
    snapshots.extend(history);
    snapshots.sort_by_key(|snapshot| snapshot.created_at_unix);
    sandboxes.sort_by_key(|sandbox| sandbox.created_at_unix);
    let named = |name: Option<String>| name.map_or_default(|name| format!("  {name}"));
    let sandboxes = sandboxes.into_iter().map(|sandbox| Node {
        label: format!("● {}  sandbox, {}{}", sandbox.id, output::state(sandbox.state), named(sandbox.name)),
        id: sandbox.id,
        parent: sandbox.parent_snapshot_id,
    });
    let snapshots = snapshots.into_iter().map(|snapshot| {
        let shelf = if snapshot.retired_at_unix.is_some() { "in history" } else { "snapshot" };
        let (size, age) = (HumanBytes(snapshot.size_bytes), output::age(snapshot.created_at_unix));
        Node {
            label: format!("○ {}  {shelf}, {size}, {age} old{}", snapshot.id, named(snapshot.name)),
            id: snapshot.id,
            parent: snapshot.parent_snapshot_id,
        }
    });
    output::lines(draw(&sandboxes.chain(snapshots).collect::<Vec<_>>()))
}

/// A node's last child continues in its column and the others branch off, so that a line of any length
/// stays narrow. A blank line separates families.
fn draw(nodes: &[Node]) -> Vec<String> {
    let known: HashSet<&str> = nodes.iter().map(|node| node.id.as_str()).collect();
    let mut children: HashMap<Option<&str>, Vec<&Node>> = HashMap::new();
    for node in nodes {
        children
            .entry(node.parent.as_deref().filter(|parent| known.contains(parent)))
            .or_default()
            .push(node);
    }
    let mut lines = Vec::new();
    for root in children.remove(&None).unwrap_or_default() {
        if !lines.is_empty() {
            lines.push(String::new());
        }
        let mut pending = vec![(root, 0_usize, false)];
        while let Some((node, depth, branches)) = pending.pop() {
            let margin = if branches { "│ ".repeat(depth - 1) + "├─" } else { "│ ".repeat(depth) };
            lines.push(margin + &node.label);
            let last_first = children.remove(&Some(&node.id)).unwrap_or_default().into_iter().rev();
            pending
                .extend(last_first.enumerate().map(|(rank, child)| (child, depth + rank.min(1), rank > 0)));
        }
    }
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lines_stay_in_their_column_and_orphans_start_a_family() {
        let lineage =
            [("a", ""), ("b", "a"), ("c", "b"), ("d", "b"), ("e", "c"), ("f", "c"), ("g", "deleted")];
        let nodes =
            lineage.map(|(id, parent)| Node { id: id.into(), parent: Some(parent.into()), label: id.into() });
        assert_eq!(draw(&nodes), ["a", "b", "├─c", "│ ├─e", "│ f", "d", "", "g"]);
    }
}
