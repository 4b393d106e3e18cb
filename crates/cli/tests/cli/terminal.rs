//! Help, completions, colour and progress.

use crate::rig::{Ran, Rig};

#[test]
fn every_command_has_an_example_that_parses_and_a_completion() {
    let rig = Rig::new();
    let (help, bash) = (rig.run("--help").succeeded().out, rig.run("completions bash").succeeded().out);
    let listed = help.split("Commands:\n").nth(1).unwrap().split("\n\n").next().unwrap().lines();
    let commands: Vec<_> =
        listed.filter(|line| !line.starts_with("   ")).filter_map(|line| line.split_whitespace().next()).collect();
    assert!(commands.len() > 10 && bash.contains("--tp-size"), "{commands:?}");
    for command in commands.into_iter().filter(|&command| command != "help") {
        let help = rig.run(&format!("{command} --help")).succeeded().out;
        let examples = help.split_once("Example").unwrap().1.replace("\n  tiletune", "\0tiletune").replace('\n', " ");
        assert!(
            examples.contains(&format!("tiletune {command}")) && bash.contains(&format!("tiletune,{command})")),
            "{command}"
        );
        for example in examples.split('\0').skip(1) {
            // With a last flag that is unknown, the parser stops there only if all before it were good.
            let words = shlex::split(example).unwrap();
            let (own, server) = words.split_at(words.iter().position(|word| word == "--").unwrap_or(words.len()));
            Ran::of(rig.command("").args(&own[1..]).arg("--nonsense").args(server)).failed(2, "'--nonsense'");
        }
    }
}

#[test]
fn output_is_plain_when_piped_or_asked_to_be() {
    let rig = Rig::new();
    let tune = |variables: &[(&str, &str)]| {
        let mut tune = rig.command("tune w8a8-block --shape 512x1024,256x256 --batch-size 16 --budget 3 --fresh");
        let Ran { out, err, .. } = Ran::of(tune.envs(variables.iter().copied())).succeeded();
        out + &err
    };
    let plain = tune(&[]);
    assert!(
        !plain.contains(['\x1b', '\r']) && plain.contains("left in all") && plain.contains("over default"),
        "{plain}"
    );
    assert!(tune(&[("CLICOLOR_FORCE", "1")]).contains('\x1b'));
    assert!(!tune(&[("CLICOLOR_FORCE", "1"), ("NO_COLOR", "1")]).contains('\x1b'));
}
