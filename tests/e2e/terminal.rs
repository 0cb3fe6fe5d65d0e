//! `lockstep-bench chat`, with its questions piped in.

use std::io::{Seek, Write};

use lockstep_tests::cluster::Launch;
use lockstep_tests::reference::Chats;

mod cpu {
    use super::*;

    #[test]
    fn a_chat_remembers_until_it_is_cleared_and_needs_the_key() {
        let launch = Launch::on_cpu(Chats::smollm2().model);
        let server = launch.serve("--api-key secret");
        let chat = |key: &str| {
            let mut lines = tempfile::tempfile().unwrap();
            let question = "What is my name?";
            writeln!(lines, "My name is Ada.\n{question}\n/clear\n{question}").unwrap();
            lines.rewind().unwrap();
            let mut command = launch.command("lockstep-bench");
            command.args(["chat", "--base-url", &server.url(""), "--api-key", key]);
            command.args(["--temperature", "0", "--max-tokens", "8"]).stdin(lines);
            command.output().unwrap()
        };
        let output = chat("secret");
        assert!(output.status.success(), "{output:?}");
        let answers = String::from_utf8(output.stdout).unwrap();
        let [_, remembered, cleared] = answers.lines().collect::<Vec<_>>()[..] else {
            panic!("{answers}")
        };
        assert!(remembered.contains("Ada") && !cleared.contains("Ada"), "{answers}");
        let refused = chat("wrong");
        assert!(
            !refused.status.success() && refused.stderr.starts_with(b"error: 401"),
            "{refused:?}"
        );
    }
}
