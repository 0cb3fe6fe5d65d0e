//! `chat`: a conversation in the terminal. Answers go to standard output, and all else to
//! standard error.

use std::io::{self, IsTerminal, Write};
use std::time::Duration;

use anyhow::{Result, bail};
use clap::Args;
use futures::TryStreamExt;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use crate::client::Client;

/// Longer than a server waits for lost ranks.
const PATIENCE: Duration = Duration::from_secs(1200);

#[derive(Args)]
pub struct Flags {
    /// The server
    #[arg(long, default_value = "http://127.0.0.1:30000")]
    base_url: String,

    /// The server's API key
    #[arg(long, env = "LOCKSTEP_API_KEY", hide_env_values = true, allow_hyphen_values = true)]
    api_key: Option<String>,

    /// A system message to begin with
    #[arg(long)]
    system: Option<String>,

    /// [default: the server's]
    #[arg(long)]
    temperature: Option<f64>,

    /// The most tokens in an answer [default: the rest of the context]
    #[arg(long)]
    max_tokens: Option<usize>,
}

pub async fn run(flags: Flags) -> Result<()> {
    let client = Client::new(&flags.base_url, flags.api_key.clone(), PATIENCE)?;
    let system = flags.system.iter().map(|text| json!({"role": "system", "content": text}));
    let mut messages: Vec<_> = system.collect();
    let (opening, has_user) = (messages.len(), io::stdin().is_terminal());
    if has_user {
        eprint!("/clear starts again, and Ctrl-D leaves.\n> ");
    }
    let mut lines = lines();
    while let Some(line) = lines.recv().await.transpose()? {
        match line.trim() {
            "" => {}
            "/clear" => messages.truncate(opening),
            question => {
                messages.push(json!({"role": "user", "content": question}));
                match answer(&client, &flags, &messages).await {
                    Ok(text) => messages.push(json!({"role": "assistant", "content": text})),
                    // The conversation is kept, so that the user can ask again.
                    Err(error) if has_user => {
                        eprintln!("error: {}", printable(&format!("{error:#}")));
                        messages.pop();
                    }
                    Err(error) => return Err(error),
                }
            }
        }
        if has_user {
            eprint!("> ");
        }
    }
    Ok(())
}

/// Reads on a thread that is not waited for, so that Ctrl-C ends the program at once.
fn lines() -> mpsc::Receiver<io::Result<String>> {
    let (sender, receiver) = mpsc::channel(1);
    std::thread::spawn(move || io::stdin().lines().all(|line| sender.blocking_send(line).is_ok()));
    receiver
}

/// Prints the answer as it comes.
async fn answer(client: &Client, flags: &Flags, messages: &[Value]) -> Result<String> {
    let body = json!({
        "messages": messages, "stream": true,
        "temperature": flags.temperature, "max_completion_tokens": flags.max_tokens,
    });
    let mut events = client.stream::<Value>("/v1/chat/completions", &body).await?;
    let (mut text, mut out) = (String::new(), io::stdout());
    while let Some(event) = events.try_next().await? {
        if let Some(cause) = event["error"]["message"].as_str() {
            bail!("{cause}");
        }
        let part = |key| event["choices"][0]["delta"][key].as_str().unwrap_or_default();
        eprint!("{}", printable(part("reasoning_content")));
        write!(out, "{}", printable(part("content")))?;
        out.flush()?;
        text += part("content");
    }
    writeln!(out)?;
    Ok(text)
}

/// A terminal would obey the control characters in a model's text.
fn printable(text: &str) -> String {
    text.replace(|next: char| next.is_control() && !"\n\t".contains(next), "\u{fffd}")
}
