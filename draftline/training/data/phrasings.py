"""Model-written questions and task wordings. `{a|b}` is a choice, and choices nest."""

import re
from random import Random

_INNERMOST_CHOICE = re.compile(r"\{([^{}]*)\}")
_IT = "{this|the} {image|image|picture|photo|photograph|scene}"
_PAGE = "{this|the} {image|image|chart|graph|figure|page|document|screenshot|diagram|plot}"
_PLEASE = "{|||Please |Can you |Could you |I need you to }"
_AT_LENGTH = (
    "{||| in detail| in detail| in great detail| thoroughly| as fully as you can| in a paragraph| step by step}"
)
_CLOSING = (
    "{||||| Explain your reasoning.| Be specific.| Give a detailed answer.| Answer in several sentences."
    "| Mention everything you notice.| Use a list.| Explain why.}"
)

ABOUT_PHOTOS = (
    *[f"{_PLEASE}{{describe|describe|explain|analyze|go through}} {_IT}{_AT_LENGTH}."] * 4,
    f"{{Write|Give|Provide|Compose}} a {{detailed|long|thorough|complete|vivid}} {{description|account}} of {_IT}.",
    f"What {{is happening|is going on|do you see|can you see|is shown|is there}} in {_IT}?{_CLOSING}",
    f"{{Tell me|Say|Write down}} {{everything you can|what you notice|all you know|more}} about {_IT}.",
    f"{_PLEASE}describe {_IT} {{to someone who cannot see it|for a blind person|to a child|for a catalogue"
    "|to a painter|from left to right|from foreground to background|like a tour guide}.",
    f"{_PLEASE}{{describe|discuss|comment on}} the {{colors|lighting|composition|background|setting|mood|textures"
    f"|main subject|people|weather|style}}{{| and the atmosphere| and the layout}} {{of|in}} {_IT}{_AT_LENGTH}.",
    f"{{List|Name|Identify}} {{all the|the main|five|the visible}} {{objects|things|elements|details}} in {_IT}"
    "{| and describe each one| and say where they are| and their colors| and what they are for}.",
    f"{{Write|Make up|Compose}} a {{short story|story|poem|news report|blog post|diary entry|social media post"
    f"|product description|postcard|travel advertisement}} {{about|inspired by|based on}} {_IT}.",
    f"{{Where|When|Why|At what time of day|In what season}} {{might|could}} {_IT} have been taken?{_CLOSING}",
    f"What {{is unusual|is interesting|stands out|matters most|might be dangerous|is beautiful}} in {_IT}?{_CLOSING}",
    f"What {{might happen next|happened just before|can be inferred|story is told}} in {_IT}?{_CLOSING}",
    f"What {{mood|feeling|message|impression}} does {_IT} {{convey|give|create}}{{|, and how|, and why}}?{_CLOSING}",
    f"How {{could you improve|would you recreate|would you summarize|would a photographer judge}} {_IT}?{_CLOSING}",
    f"{{Write|Suggest}} {{alt text|a caption|three captions|a title and a summary|five questions}} for {_IT}.",
    f"{{How many things are|Who or what is|Which colors are|Is there any text|Are there people}} in {_IT}?{_CLOSING}",
    "{What is this|What am I looking at|What kind of place is this|What is the main subject}?"
    "{ Describe it in detail.| Tell me about it.| Explain how you can tell.| Give some background.}",
)
ABOUT_GRAPHICS = (
    *[f"{_PLEASE}{{describe|describe|explain|analyze|summarize|interpret}} {_PAGE}{_AT_LENGTH}."] * 4,
    f"What {{does {_PAGE} show|is {_PAGE} about|can be learned from {_PAGE}|is the purpose of {_PAGE}}}?{_CLOSING}",
    f"{_PLEASE}{{read|transcribe|extract|write out}} {{the|all the}} text in {_PAGE}.",
    f"What are the {{main points|trends|key findings|labels and values|sections|options}} in {_PAGE}?{_CLOSING}",
    f"{_PLEASE}describe the {{layout|structure|axes and the data|design|contents|elements}} of {_PAGE}{_AT_LENGTH}.",
    f"{{Write|Give}} {{a report on|a detailed description of|a summary of|alt text for|three facts from}} {_PAGE}.",
    f"{{Explain|Present}} {_PAGE} to {{a beginner|a colleague|someone who cannot see it|a student}}.",
    f"{{What kind of document is this|How would someone use this|Which part stands out}}?{_CLOSING}",
    "{Turn this into a table|Compare the values shown|List everything that is written here}.",
)
ABOUT_SEVERAL = (
    f"{_PLEASE}{{describe|compare|contrast}} {{these|the}} {{images|pictures}}{_AT_LENGTH}.",
    f"What {{do these images have in common|are the differences between the images|does each image show}}?{_CLOSING}",
    "{Write a story that links these pictures|Describe each image in turn|Describe the first image, then the last}.",
)
FOLLOW_UPS = (
    f"{_PLEASE}{{explain that|go on|expand on your answer|say more about it|justify that}}{_AT_LENGTH}.",
    "{Rewrite|Redo|Rephrase} {your previous answer|that|your response} {as a list|as a poem|for a child|more formally"
    "|in simpler words|as a table|as an email|in the style of a newspaper|with more detail|as JSON|with an analogy}.",
    "{Summarize|Critique|Check|Improve} {your previous answer|what you just wrote|your reply}{|, step by step}.",
    "{Give|Add|Suggest} {an example|three more examples|another point of view|some alternatives|the pros and cons}.",
    "{Why is that|Are you sure|What else is important|What would change if it were twice as large}?" + _CLOSING,
)
AROUND_PROMPTS = (
    "TEXT{ |\n|\n\n}{Explain in detail.|Think step by step.|Give a thorough answer with examples.|Show your work.}",
    "{Answer in detail|Explain step by step|Write a long answer to this|Give a well-organized reply}:{ |\n}TEXT",
    "{Pretend to be|Act as|Imagine you are|Take the role of} {a teacher|a scientist|a pirate|a doctor|a poet"
    "|an engineer|a historian|a detective|a coach}{. Reply in character| and answer this}:{ |\n}TEXT",
    "{Write|Compose|Draft} {an essay|a blog post|a short story|an email|a speech|a dialogue|a news article|a poem"
    "|a lesson plan|a persuasive letter} {about|inspired by|on} {this|the following}:{ |\n}TEXT",
    "{Write|Develop|Implement} a {Python|Python|Python|JavaScript|C++} {program|function} {for|about} this:\nTEXT",
)
AROUND_PASSAGES = (
    *["{Summarize|Summarise|Sum up|Write a summary of}{| this| the following text| this article}:{ |\n|\n\n}TEXT"] * 3,
    "TEXT\n\n{Summarize the above.|What are the key points?|Explain this in plain words.|What is this about?}",
    "{Rewrite|Paraphrase|Proofread|Simplify|Continue|Turn into a news report}{| the following}:{ |\n}TEXT",
    "{Extract|List} the {names|facts|dates and numbers|main ideas} in this text{| as JSON| as a table}:\nTEXT",
)
INTO_LANGUAGE = ("Translate {this |the following |}{to|into} {German|German|German|French|Spanish}:{ |\n}TEXT",)
INTO_ENGLISH = ("Translate {this |the following |this text |}{to|into} English:{ |\n}TEXT",)


def phrase(templates: tuple[str, ...], random: Random, text: str = "") -> str:
    """One wording, with `text` in the place of TEXT."""
    wording, choices = random.choice(templates), 1
    while choices:
        wording, choices = _INNERMOST_CHOICE.subn(lambda match: random.choice(match[1].split("|")), wording)
    if wording.startswith(("Can you", "Could you")):
        wording = wording.removesuffix(".") + "?"
    return (wording[0].upper() + wording[1:]).replace("TEXT", text)
