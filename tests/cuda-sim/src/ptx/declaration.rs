//! Parses the top level of a module: its variables, and its functions without their bodies.

use super::lexer::{Lexer, Literal};
use super::{Space, Statement, Type, body};
use crate::error::ensure;
use crate::{Result, gb10};

#[derive(Default)]
pub(crate) struct Source {
    pub(crate) variables: Vec<Variable>,
    pub(crate) functions: Vec<Function>,
}

pub(crate) struct Variable {
    pub(crate) name: String,
    pub(crate) space: Space,
    pub(crate) alignment: usize,
    /// Zero for dynamic shared memory, whose size the launch gives.
    pub(crate) bytes: usize,
    pub(crate) initial: Vec<u8>,
}

pub(crate) struct Function {
    pub(crate) name: String,
    pub(crate) is_kernel: bool,
    pub(crate) results: Vec<Variable>,
    pub(crate) parameters: Vec<Variable>,
    /// The most threads in a block, from `__launch_bounds__`.
    pub(crate) max_threads: Option<u32>,
    pub(crate) required_block: Option<[u32; 3]>,
    /// The body stays unparsed until it is needed, since a program uses few of a module's kernels.
    body: String,
    body_line: u32,
}

impl Source {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let mut source = Self::default();
        let lexer = &mut Lexer::new(text, 1);
        while !lexer.peek().is_empty() {
            match lexer.peek() {
                ".version" | ".file" => lexer.skip_line(),
                ".visible" | ".extern" | ".weak" => _ = lexer.take(),
                ".target" => check_target(lexer)?,
                ".address_size" => {
                    lexer.take();
                    lexer.expect("64")?;
                }
                ".section" => {
                    lexer.take();
                    lexer.take();
                    lexer.braces()?;
                }
                ".entry" | ".func" => source.functions.extend(Function::parse(lexer)?),
                _ => {
                    source.variables.push(Variable::parse(lexer)?);
                    lexer.expect(";")?;
                }
            }
        }
        Ok(source)
    }

    pub(crate) fn variable(&self, name: &str) -> Option<&Variable> {
        self.variables.iter().find(|variable| variable.name == name)
    }

    pub(crate) fn function(&self, name: &str) -> Option<&Function> {
        self.functions.iter().find(|function| function.name == name)
    }
}

/// PTX runs on the architecture that it names and on later ones, but `sm_90a` only on sm_90, and `sm_120f` only
/// within its family.
fn check_target(lexer: &mut Lexer) -> Result {
    lexer.take();
    let target = lexer.peek();
    let number = target.strip_prefix("sm_").and_then(|rest| rest.trim_end_matches(['a', 'f']).parse::<u32>().ok());
    let number = number.ok_or_else(|| lexer.unexpected())?;
    let capability = gb10::compute_capability();
    let oldest = match target.chars().last() {
        Some('a') => capability,
        Some('f') => capability / 10 * 10,
        _ => 0,
    };
    ensure!((oldest..=capability).contains(&number), Invalid, "PTX for {target} does not run on sm_{capability}");
    lexer.skip_line();
    Ok(())
}

impl Variable {
    pub(super) fn parse(lexer: &mut Lexer) -> Result<Self> {
        let space = lexer.directive(Space::parse).ok_or_else(|| lexer.unexpected())?;
        let alignment = parse_alignment(lexer)?;
        let element = lexer.directive(Type::parse).ok_or_else(|| lexer.unexpected())?;
        if lexer.take_if(".ptr") {
            // Hints about what the pointer points at.
            lexer.directive(Space::parse);
            parse_alignment(lexer)?;
        }
        let name = lexer.name()?.to_owned();
        let mut bytes = element.bytes();
        while lexer.take_if("[") {
            bytes *= lexer.list("]", Lexer::integer)?.first().map_or(0, |&length| length as usize);
        }
        let initial = if lexer.take_if("=") { parse_initialiser(lexer, element)? } else { Vec::new() };
        Ok(Self { name, space, alignment: alignment.max(element.bytes()), bytes: bytes.max(initial.len()), initial })
    }
}

fn parse_alignment(lexer: &mut Lexer) -> Result<usize> {
    Ok(if lexer.take_if(".align") { lexer.integer()? as usize } else { 1 })
}

fn parse_initialiser(lexer: &mut Lexer, element: Type) -> Result<Vec<u8>> {
    if lexer.take_if("{") {
        return Ok(lexer.list("}", |lexer| parse_initialiser(lexer, element))?.concat());
    }
    let start = lexer.clone();
    let bits = lexer.literal()?.bits(element).ok_or_else(|| start.unexpected())?;
    Ok(bits.to_le_bytes()[..element.bytes()].to_vec())
}

impl Literal {
    /// The literal as a value of this type, if it can be one.
    pub(crate) fn bits(self, ty: Type) -> Option<u64> {
        match (self, ty) {
            (Self::Integer(value), Type::Pred) => Some(u64::from(value != 0)),
            (Self::Integer(value), _) if ty.is_integer() || value == 0 => Some(value),
            (Self::Single(value), Type::F32 | Type::U32) => Some(value.to_bits().into()),
            (Self::Single(value), Type::F64) => Some(f64::from(value).to_bits()),
            (Self::Double(value), Type::F64 | Type::U64) => Some(value.to_bits()),
            (Self::Double(value), Type::F32) => Some((value as f32).to_bits().into()),
            _ => None,
        }
    }
}

impl Function {
    /// Returns `None` for a declaration without a body.
    fn parse(lexer: &mut Lexer) -> Result<Option<Self>> {
        let variables = |lexer: &mut Lexer| match lexer.take_if("(") {
            true => lexer.list(")", Variable::parse),
            false => Ok(Vec::new()),
        };
        let is_kernel = lexer.take() == ".entry";
        let results = variables(lexer)?;
        let name = lexer.name()?.to_owned();
        let parameters = variables(lexer)?;
        let mut max_threads = None;
        let mut required_block = None;
        loop {
            if lexer.take_if(".maxntid") {
                max_threads = Some(parse_dimensions(lexer)?.iter().product());
            } else if lexer.take_if(".reqntid") {
                required_block = Some(parse_dimensions(lexer)?);
            } else if lexer.take_if(".minnctapersm") || lexer.take_if(".maxnreg") {
                lexer.integer()?;
            } else if lexer.take_if(";") {
                return Ok(None);
            } else if !lexer.take_if(".noreturn") {
                break;
            }
        }
        let body_line = lexer.line();
        let body = lexer.braces()?.to_owned();
        Ok(Some(Self { name, is_kernel, results, parameters, max_threads, required_block, body, body_line }))
    }

    pub(crate) fn body(&self) -> Result<Vec<Statement<'_>>> {
        body::parse(&mut Lexer::new(&self.body, self.body_line))
    }
}

fn parse_dimensions(lexer: &mut Lexer) -> Result<[u32; 3]> {
    let mut dimensions = [1; 3];
    for dimension in &mut dimensions {
        *dimension = lexer.integer()? as u32;
        if !lexer.take_if(",") {
            break;
        }
    }
    Ok(dimensions)
}
