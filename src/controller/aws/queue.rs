//! The queue that brings interruption notices.

use async_trait::async_trait;

use super::api::Reply;

pub struct Message {
    pub body: String,
    pub receipt: String,
}

#[async_trait]
pub trait Queue: Send + Sync {
    fn url(&self) -> &str;
    /// Waits up to 20 seconds for messages.
    async fn receive(&self) -> Reply<Vec<Message>>;
    async fn acknowledge(&self, message: Message) -> Reply<()>;
}
