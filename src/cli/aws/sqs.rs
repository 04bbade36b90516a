//! The SQS queue to which EventBridge sends interruption notices.

use async_trait::async_trait;
use aws_config::Region;
use aws_sdk_sqs::Client;
use drover_controller::aws::{
    count_call,
    queue::{Message, Queue},
};

use super::{errors::classify, sdk::loader};
use crate::plan::failure::AwsFailure;

pub struct SqsQueue {
    sdk: Client,
    url: String,
}

impl SqsQueue {
    /// The region is the URL's, else the SDK's default.
    pub async fn connect(url: &str) -> Self {
        let mut loader = loader();
        if let Some((region, _)) = url.strip_prefix("https://sqs.").and_then(|host| host.split_once('.')) {
            loader = loader.region(Region::new(region.to_owned()));
        }
        Self { sdk: Client::new(&loader.load().await), url: url.to_owned() }
    }
}

#[async_trait]
impl Queue for SqsQueue {
    fn url(&self) -> &str {
        &self.url
    }

    async fn receive(&self) -> Result<Vec<Message>, AwsFailure> {
        let request = self.sdk.receive_message().queue_url(&self.url).max_number_of_messages(10).wait_time_seconds(20);
        // A spot warning leaves two minutes, so one that could not be handled must come back soon.
        let reply = request.visibility_timeout(15).send().await.map_err(|error| classify("ReceiveMessage", &error));
        count_call("ReceiveMessage", reply.as_ref().err());
        let messages = reply?.messages.unwrap_or_default().into_iter();
        Ok(messages
            .filter_map(|it| Some(Message { body: it.body.unwrap_or_default(), receipt: it.receipt_handle? }))
            .collect())
    }

    async fn acknowledge(&self, message: Message) -> Result<(), AwsFailure> {
        let request = self.sdk.delete_message().queue_url(&self.url).receipt_handle(message.receipt);
        let reply = request.send().await.map(drop).map_err(|error| classify("DeleteMessage", &error));
        count_call("DeleteMessage", reply.as_ref().err());
        reply
    }
}
