//! Lets a command finish its current step when it gets a signal.

use tokio::signal::unix::{SignalKind, signal};
use tokio_util::sync::CancellationToken;

/// Returns a token that the next of these signals cancels. They no longer end the process.
pub fn cancelled_by(kinds: &[SignalKind]) -> std::io::Result<CancellationToken> {
    let token = CancellationToken::new();
    for kind in kinds {
        let (mut signals, token) = (signal(*kind)?, token.clone());
        tokio::spawn(async move {
            signals.recv().await;
            token.cancel();
        });
    }
    Ok(token)
}
